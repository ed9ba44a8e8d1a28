// Loaded ahead of torch's libraries, so that these definitions replace torch's own.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <optional>

// With no accelerator, autograd does not ask the driver for streams.
namespace at::accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return std::nullopt; }
bool isAccelerator(c10::DeviceType) { return false; }
}  // namespace at::accelerator

// Called once torch is imported. Selecting a CUDA device then does nothing.
extern "C" void ignore_device_guards() {
  static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::DeviceType::CUDA)].store(&guard);
}
