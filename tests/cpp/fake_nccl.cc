// Stands in for an NCCL of the version FAKE_VERSION.

extern "C" __attribute__((visibility("default"))) int ncclGetVersion(int* version) {  // NOLINT
  *version = FAKE_VERSION;
  return 0;
}
