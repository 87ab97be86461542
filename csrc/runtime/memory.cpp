#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "runtime/guard.h"

namespace pl {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int kBind = 2, kInterleave = 3;  // the kernel's MPOL_ numbers

size_t whole_pages(size_t bytes) { return (std::max<size_t>(bytes, 1) + kHugePage - 1) / kHugePage * kHugePage; }

}  // namespace

Region::Region(size_t bytes) : bytes_(whole_pages(bytes)) {
  void* mapping =
      mmap(nullptr, bytes_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  data_ = static_cast<uint8_t*>(mapping) + lead;
  if (lead) munmap(mapping, lead);
  munmap(data_ + bytes_, kHugePage - lead);
  madvise(data_, bytes_, MADV_HUGEPAGE);
  // A child process has no workers, and sharing would make each later write split a huge page.
  madvise(data_, bytes_, MADV_DONTFORK);
  forbid(data_ + bytes, bytes_ - bytes);
}

Region::Region(Region&& other) noexcept { *this = std::move(other); }

Region& Region::operator=(Region&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Region::~Region() {
  if (!data_) return;
  allow(data_, bytes_);
  munmap(data_, bytes_);
}

int Region::bind(const std::vector<int32_t>& node_ids) {
  std::vector<unsigned long> mask(*std::max_element(node_ids.begin(), node_ids.end()) / 64 + 1);
  for (const int id : node_ids) mask[id / 64] |= 1ul << id % 64;
  const int mode = node_ids.size() == 1 ? kBind : kInterleave;
  return syscall(SYS_mbind, data_, bytes_, mode, mask.data(), mask.size() * 64 + 1, 0) ? errno : 0;
}

void* Region::disown() { return std::exchange(data_, nullptr); }

Region Region::adopt(void* data, size_t bytes) {
  Region region;
  region.data_ = static_cast<uint8_t*>(data), region.bytes_ = whole_pages(bytes);
  return region;
}

void discard(uint8_t* data, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), lead = -reinterpret_cast<uintptr_t>(data) % page;
  if (bytes > lead) madvise(data + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

}  // namespace pl
