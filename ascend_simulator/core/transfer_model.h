// Adds a stream's copies, memsets and collectives to the profile, if one is being recorded.

#ifndef ASCEND_SIMULATOR_CORE_TRANSFER_MODEL_H_
#define ASCEND_SIMULATOR_CORE_TRANSFER_MODEL_H_

#include <cstdint>
#include <string_view>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/recent_work.h"

namespace ascend_simulator {

// HCCL's rate for the link between two cards of a server.
inline constexpr double kCardLinkBytesPerSecond = 18.3 * (1 << 30);

enum class Route { kWithinDevice, kHostToDevice, kDeviceToHost, kBetweenDevices };

void RecordCopy(const Chip& chip, RecentWork& recent, Route route, const Accesses& from,
                const Accesses& to);

// CANN fills a buffer on the host, and sends that to the card.
void RecordMemset(const Chip& chip, std::uint64_t bytes);

// One rank's part, which hccl/time_model.h times.
void RecordCollective(std::string_view name, std::uint64_t bytes_read, std::uint64_t bytes_written,
                      std::uint64_t bytes_over_busiest_link, double seconds);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_TRANSFER_MODEL_H_
