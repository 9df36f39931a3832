// lossd's C++ interface: a request for each loss, and a client or an engine to compute it.
#pragma once

#include "client/cpp/calls.h"
#include "client/cpp/client.h"
#include "kernels/error.h"
#include "server/engine/engine.h"
