#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct CUstream_st;

namespace moesaic {

/// A cudaStream_t. The CPU backend has no streams and finishes before it returns.
using Stream = CUstream_st*;

enum class DType : std::uint8_t { bf16, fp16, fp32, e4m3, e8m0, u8, i8, i32, i64 };

constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::i64:
      return 8;
    case DType::fp32:
    case DType::i32:
      return 4;
    case DType::bf16:
    case DType::fp16:
      return 2;
    default:
      return 1;
  }
}

std::string_view name_of(DType dtype);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  /// "cpu", "cuda" or "cuda:N".
  static Device parse(std::string_view name);
  /// The first Hopper GPU, or the CPU where there is none.
  static Device best();

  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::cuda; }
  bool operator==(const Device&) const = default;
};

std::string name_of(Device device);

/// A view of memory that someone else owns. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::bf16;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view.
  static Tensor of(const void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape);
  static Tensor of(const void* data, DType dtype, Device device, std::span<const std::int64_t> shape);

  /// The first `rank` entries of `shape`.
  [[nodiscard]] std::span<const std::int64_t> sizes() const { return {shape.data(), static_cast<std::size_t>(rank)}; }
  [[nodiscard]] std::int64_t count() const;
  /// Of the elements alone, without any gaps between them.
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(count()) * size_of(dtype); }
  [[nodiscard]] bool is_contiguous() const;
  /// `length` entries along `dim`, from `start`, `step` apart.
  [[nodiscard]] Tensor slice(int dim, std::int64_t start, std::int64_t length, std::int64_t step = 1) const;
  [[nodiscard]] Tensor select(int dim, std::int64_t index) const;
  [[nodiscard]] Tensor transpose(int first, int second) const;
  [[nodiscard]] Tensor unsqueeze(int dim) const;
};

/// A view together with a share in the memory behind it. Copies share that memory.
struct Buffer : Tensor {
  std::shared_ptr<void> owner;

  /// Row-major and uninitialised.
  static Buffer allocate(DType dtype, Device device, std::initializer_list<std::int64_t> shape);
  static Buffer allocate(DType dtype, Device device, std::span<const std::int64_t> shape);
  /// A row-major copy of `source` on `device`.
  static Buffer copy_of(const Tensor& source, Device device, Stream stream = nullptr);
};

/// Returns memory aligned to 256 bytes on a GPU and to 64 on the host, or throws.
using Allocator = std::shared_ptr<void> (*)(Device device, std::size_t bytes);

/// While it lives, every Buffer that this thread allocates comes from `allocator`, the library's own included.
class AllocatorScope {
 public:
  explicit AllocatorScope(Allocator allocator);
  ~AllocatorScope();
  AllocatorScope(const AllocatorScope&) = delete;
  AllocatorScope& operator=(const AllocatorScope&) = delete;

 private:
  Allocator previous_;
};

/// Copies between views of one shape and type, on any devices, with any strides. Host memory is free to use on return.
void copy(const Tensor& source, const Tensor& target, Stream stream = nullptr);

/// Waits for the stream's work.
void synchronize(Device device, Stream stream = nullptr);

}  // namespace moesaic
