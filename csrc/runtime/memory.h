// Anonymous huge-page memory that can be bound to NUMA nodes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pl {

class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes);  // zeroed, and committed as it is touched; data() is null on failure
  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  ~Region();

  uint8_t* data() const { return data_; }

  // Binds to one node, or interleaves over several. Gives 0 or an errno.
  int bind(const std::vector<int32_t>& node_ids);

  // Ownership across the C interface.
  void* disown();
  static Region adopt(void* data, size_t bytes);

 private:
  uint8_t* data_ = nullptr;
  size_t bytes_ = 0;
};

// Returns the memory of the whole pages within part of a region to the system.
void discard(uint8_t* data, size_t bytes);

}  // namespace pl
