// Indexing and autograd ask a device's backend about streams even when its tensors are fake, and a CPU build of torch
// has no backend for CUDA. This one has a single stream and does nothing. It is preloaded, so that its two functions
// take the place of torch's.
#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto kCuda = c10::DeviceType::CUDA;

c10::Stream theStream() {
  return c10::Stream(c10::Stream::DEFAULT, c10::Device(kCuda, 0));
}

class IdleBackend final : public c10::impl::NoOpDeviceGuardImpl<kCuda> {
 public:
  c10::Stream getDefaultStream(c10::Device) const override {
    return theStream();
  }
  c10::Stream getStream(c10::Device) const noexcept override {
    return theStream();
  }
  c10::Stream exchangeStream(c10::Stream) const noexcept override {
    return theStream();
  }

  // With one stream, events have nothing to order.
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
};

class ReadyDevice final : public at::CUDAHooksInterface {
 public:
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, IdleBackend);

std::optional<c10::DeviceType> at::accelerator::getAccelerator(bool) {
  return kCuda;
}

const at::CUDAHooksInterface& at::detail::getCUDAHooks() {
  static const ReadyDevice device;
  return device;
}
