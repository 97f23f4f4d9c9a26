// The simulated GPU's kernels. Nearly all are the CPU's, run on the device's memory in place.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/GeneratorForPrivateuseone.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "machine.h"

namespace sim {

using at::Tensor;
using Ints = c10::IntArrayRef;
template <class T>
using Maybe = std::optional<T>;

static Allocator& allocator = *new Allocator;
static Hooks& hooks = *new Hooks;
REGISTER_ALLOCATOR(KIND, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
static const bool is_hooked = (at::RegisterPrivateUse1HooksInterface(&hooks), true);

static Block& block_of(const Tensor& tensor) {
  auto block = tensor.storage().data_ptr().cast_context<Block>(&release);
  TORCH_CHECK(block, "Cannot access data pointer of a tensor that has no memory on sim");
  return *block;
}

static Tensor like(const Tensor& tensor, c10::Storage storage, c10::DispatchKeySet keys) {
  auto twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

// A CPU tensor on the same memory, once the copies that this stream has queued for it have landed.
static Tensor on_host(const Tensor& tensor, bool writes = false) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  Lock lock(machine.mutex);
  Block& block = block_of(tensor);
  land(current, block.queued[current]);
  use(block, writes);
  return like(tensor, block.memory, c10::DispatchKeySet(c10::DispatchKey::CPU));
}

static Tensor on_device(Tensor result) {
  if (!result.defined()) return result;
  if (result.storage().use_count() > 1 || result.storage_offset()) result = result.clone();
  c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                       adopt(result.storage()), &allocator, true);
  Tensor moved = like(result, storage, KEYS);
  on_host(moved, true);
  return moved;
}

// The kernel has resized its `out` argument.
static void follow(const Tensor& host, const Tensor& tensor) {
  if (host.storage().nbytes() != tensor.storage().nbytes()) {
    tensor.storage().set_data_ptr_noswap(adopt(host.storage()));
    tensor.storage().set_nbytes(host.storage().nbytes());
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  on_host(tensor, true);
}

template <class Function>
static c10::IValue mapped(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(mapped(item, function));
  return list;
}

// While this lives, the CPU's kernels draw from a generator of the device's.
struct Drawing {
  at::Generator own, hosts = at::detail::getDefaultCPUGenerator();
  explicit Drawing(at::Generator generator) : own(generator) { swap(); }
  ~Drawing() { swap(); }
  void swap() {
    Tensor state = own.get_state();
    own.set_state(hosts.get_state());
    hosts.set_state(state);
  }
};

static void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto& parameters = op.schema().arguments();
  std::vector<std::pair<Tensor, Tensor>> twins;
  at::Generator generator = hooks.getDefaultGenerator(0);
  auto argument = stack->end() - parameters.size();
  for (const auto& parameter : parameters) {
    bool writes = parameter.alias_info() && parameter.alias_info()->isWrite();
    if (argument->isGenerator()) {
      generator = std::exchange(*argument, c10::IValue()).toGenerator();
      TORCH_CHECK(generator.device() == DEVICE, "Expected a 'sim' device type for generator");
    } else if (argument->isDevice()) {
      *argument = c10::Device(c10::kCPU);
    }
    *argument = mapped(*argument, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      bool may_stay = (!tensor.dim() && !writes) || parameter.name() == "indices";
      TORCH_CHECK(!tensor.is_cpu() || may_stay, "Expected all tensors to be on the same device, but ",
                  op.schema().name(), " got its ", parameter.name(), " on the CPU");
      return twins.emplace_back(on_host(tensor, writes), tensor).first;
    });
    ++argument;
  }
  {
    Maybe<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  for (const auto& [host, tensor] : twins) {
    if (host.sizes() != tensor.sizes()) follow(host, tensor);
  }
  for (auto result = stack->end() - op.schema().returns().size(); result < stack->end(); ++result) {
    *result = mapped(*result, [&](const Tensor& made) {
      for (const auto& [host, tensor] : twins) {
        if (made.is_same(host)) return tensor;
      }
      return on_device(made);
    });
  }
  // The host needs the result, or its size.
  bool reads = op.hasTag(at::Tag::data_dependent_output);
  if (reads || op.schema().name() == "aten::nonzero") wait_on_host(now(current));
}

// As on CUDA, a copy runs beside the host only if it is one run of bytes, in pinned memory.
static bool is_direct(const Tensor& from, const Tensor& to) {
  if (from.dtype() != to.dtype() || from.sizes() != to.sizes()) return false;
  for (int64_t axis = 0; axis < to.dim(); ++axis) {
    if (to.size(axis) > 1 && from.stride(axis) != to.stride(axis)) return false;
  }
  bool is_plain = from.is_conj() == to.is_conj() && from.is_neg() == to.is_neg();
  return is_plain && to.is_non_overlapping_and_dense() &&
         is_pinned((to.is_cpu() ? to : from).storage().data());
}

static void enqueue(const Tensor& from, const Tensor& to) {
  Lock lock(machine.mutex);
  Block& block = block_of(to.is_cpu() ? from : to);
  bool overtakes = use(block, !to.is_cpu());
  block.queued[current] = block.used[current];
  auto memory = [&](const Tensor& t) { return t.is_cpu() ? t.storage() : block.memory; };
  auto offset = [](const Tensor& t) { return size_t(t.storage_offset() * t.itemsize()); };
  machine.streams[current].queue.push_back({block.queued[current], memory(from), memory(to),
                                            offset(from), offset(to), to.nbytes(), overtakes});
}

static Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  if (from.is_cpu() != to.is_cpu()) {
    counter("transferred") += to.numel() * std::min(from.itemsize(), to.itemsize());
    if (non_blocking && is_direct(from, to)) {
      enqueue(from, to);
      return to;
    }
    wait_on_host(now(current));
  }
  on_host(to, true).copy_(on_host(from));
  return to;
}

// As on a GPU, 16-bit values are multiplied in float32. Most processors would take far longer.
static Tensor widened(const Tensor& tensor) {
  Tensor host = on_host(tensor);
  return host.defined() && host.itemsize() < 4 ? host.to(at::kFloat) : host;
}

// Torch's fake tensors expect a contiguous result here. On request it has its input's layout, as
// with cuDNN.
static Tensor narrowed(const Tensor& result, const Tensor& like) {
  bool keeps = counter("keeps_layout") && result.dim() == like.dim();
  auto layout = keeps ? like.suggest_memory_format() : at::MemoryFormat::Contiguous;
  return on_device(result.to(like.scalar_type()).contiguous(layout));
}

static Tensor convolution(const Tensor& x, const Tensor& weight, const Maybe<Tensor>& bias,
                          Ints stride, Ints padding, Ints dilation, bool transposed, Ints extra,
                          int64_t groups) {
  TORCH_CHECK(x.device() == weight.device() && x.dtype() == weight.dtype(),
              "Input type (", x.toString(), ") and weight type (", weight.toString(), ") differ");
  return narrowed(at::convolution(widened(x), widened(weight), widened(bias.value_or(Tensor())),
                                  stride, padding, dilation, transposed, extra, groups), x);
}

static std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad, const Tensor& x, const Tensor& weight, Ints stride, Ints padding,
    Ints dilation, bool transposed, Ints extra, int64_t groups, std::array<bool, 3> wanted) {
  auto [of_x, of_weight, of_bias] =
      at::convolution_backward(widened(grad), widened(x), widened(weight), Ints{grad.size(1)},
                               stride, padding, dilation, transposed, extra, groups, wanted);
  auto given = [&](const Tensor& t, int index) { return wanted[index] ? narrowed(t, x) : Tensor(); };
  return {given(of_x, 0), given(of_weight, 1), given(of_bias, 2)};
}

static Tensor empty(Ints size, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device>,
                    Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(type), format);
}

static Tensor empty_strided(Ints size, Ints stride, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                            Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS,
                                           c10::dtype_or_default(type));
}

static const Tensor& resize(const Tensor& tensor, Ints size, Maybe<at::MemoryFormat> format) {
  on_host(tensor);
  return at::native::resize_(tensor, size, format);
}

static Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, Ints size,
                           Ints stride) {
  return at::native::set_storage_cpu_(tensor, storage, offset, size, stride);
}

// As for CUDA, `.data =` may move a tensor between the host and the device.
static bool may_replace_data(const Tensor&, const Tensor&) { return true; }

static torch::CppFunction cpu_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("resize_", &resize);
  m.impl("set_.source_Storage_storage_offset", &set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(&at::native::set_));
  m.impl("set_.source_Tensor", &at::native::set_tensor_);
  m.impl("is_set_to", &at::native::is_set_to);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("unfold", &at::native::unfold);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  m.impl("_copy_from", &copy);
  m.impl("convolution_overrideable", &convolution);
  m.impl("convolution_backward_overrideable", &convolution_backward);
  m.impl("record_stream", +[](Tensor&, at::Stream) {});
  m.impl("_has_compatible_shallow_copy_type", &may_replace_data);

  // A GPU has kernels of its own where the CPU has, and so makes none of a composite's temporaries.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    auto has = [&](c10::DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool is_lacking = name.name == "aten::batch_norm_update_stats";  // As on Apple's GPUs.
    if (name.getNamespace() == "aten" && has(c10::DispatchKey::CPU) && !is_lacking &&
        !has(c10::DispatchKey::PrivateUse1) && !has(c10::DispatchKey::CompositeImplicitAutograd)) {
      m.impl(c10::toString(name).c_str(), cpu_kernel());
    }
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(cpu_kernel()); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", &may_replace_data);
}

// `copy` resolves these flags itself. Torch would do that by copying, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

// Gloo serves it, as NCCL serves CUDA. Torch would warn that this replaces its own kernels.
static const auto COLLECTIVES = {"allreduce_", "allgather_", "broadcast_"};
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (auto name : COLLECTIVES) m.impl(name, cpu_kernel());
}

#if !HAS_MEMORY_INTERFACE  // An older torch has no defaults for these.
static at::Generator new_generator(c10::DeviceIndex index) { return hooks.getNewGenerator(index); }
static const at::_GeneratorRegister generators(new_generator);

TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, m) {
  for (auto name : COLLECTIVES) m.impl(name, torch::CppFunction::makeFallthrough());
}
#endif

TORCH_LIBRARY(sim, m) {
  m.def("get", [](std::string name) { return counter(name); });
  m.def("set", [](std::string name, int64_t value) { counter(name) = value; });
  m.def("generator", []() { return hooks.getDefaultGenerator(0); });
}

}  // namespace sim

// Autocast follows CUDA's lists.
namespace at::autocast {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define IN_16_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_32_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define INTO_32_BITS(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_THE_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(IN_16_BITS)
  AT_FORALL_FP32(IN_32_BITS)
  AT_FORALL_FP32_SET_OPT_DTYPE(INTO_32_BITS)
  AT_FORALL_PROMOTE(IN_THE_WIDEST)
}

}  // namespace at::autocast
