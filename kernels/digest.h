// A 128-bit hash of all of a tensor's bytes that is the same on every backend.
//
// Each 8-byte word is mixed with its index, and the results are added, so words can be visited in
// any order. It tells weights apart; it does not resist an attacker.
#pragma once

#include "base/float16.h"

namespace lossd {

struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  LOSSD_HD void Add(uint64_t word, uint64_t index) {
    low += Mix(word + (index + 1) * 0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9, 0x94d049bb133111eb);
    high += Mix(word ^ ((index + 1) * 0xd1342543de82ef95), 0xff51afd7ed558ccd, 0xc4ceb9fe1a85ec53);
  }

  LOSSD_HD void Merge(const Digest& other) {
    low += other.low;
    high += other.high;
  }

  // Word `index` of `bytes` bytes at any alignment, padded with zeros at the end.
  LOSSD_HD static uint64_t Word(const void* data, int64_t bytes, int64_t index) {
    uint64_t word = 0;
    const char* start = static_cast<const char*>(data) + 8 * index;
    if (8 * index + 8 <= bytes) {
      memcpy(&word, start, 8);
    } else {
      for (int i = 0; 8 * index + i < bytes; ++i) {
        word |= uint64_t{static_cast<uint8_t>(start[i])} << (8 * i);
      }
    }
    return word;
  }

  // A bijection, so changing any one word always changes the digest.
  LOSSD_HD static uint64_t Mix(uint64_t x, uint64_t first, uint64_t second) {
    x = (x ^ (x >> 32)) * first;
    x = (x ^ (x >> 32)) * second;
    return x ^ (x >> 32);
  }
};

}  // namespace lossd
