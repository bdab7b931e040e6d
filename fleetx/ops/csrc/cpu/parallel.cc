#include "parallel.h"

namespace fleetx {

int thread_count = 1;

FLEETX_KERNEL fleetx_set_threads(Index threads) { thread_count = static_cast<int>(threads); }

}  // namespace fleetx
