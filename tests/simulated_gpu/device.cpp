// A tensor on this device says "cuda" and lies in host memory. Each operator has one CUDA kernel, `run`, which checks
// the call as CUDA would, labels the tensors "cpu", calls the CPU's kernel and labels them back. Everything above the
// kernels is torch's own: autocast, autograd, DDP and FSDP.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <atomic>
#include <set>

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::IValue;
using Operator = c10::OperatorHandle;
using Stack = torch::jit::Stack;
using Names = std::set<std::string>;

namespace {

constexpr int DEVICES = 2;
const Device HOST(c10::kCPU);

struct Launch {
  Operator op;
  Stack arguments, results;
};
using Graph = std::vector<Launch>;

thread_local int current = 0;  // As in CUDA, a new thread starts on the first device.
thread_local Graph* capture = nullptr;
thread_local bool in_kernel = false;
std::atomic<int> used_devices = 0;  // A bit for each on which this process would have a context.
bool waits_are_errors = false;
void (*listener)(const char* kind, const char* what) = nullptr;

// ---- What torch asks of a device ----

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(c10::kCUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  // There is one stream, and its work is done as soon as it is launched.
  c10::Stream getStream(Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}
  void synchronizeEvent(void*) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return DEVICES; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

// ---- Labels ----

struct Relabelled : c10::TensorImpl {  // These members are protected.
  void move_to(Device device) {
    _change_backend_component_keys(device);
    device_opt_ = device;
  }
};

void label(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void label(const Tensor& tensor, Device device) {
  static_cast<Relabelled*>(tensor.unsafeGetTensorImpl())->move_to(device);
  if (tensor.is_sparse()) {
    auto* parts = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    label(parts->indices(), device);
    label(parts->values(), device);
  } else if (tensor.has_storage()) {
    label(tensor.storage(), device);
  }
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (const Tensor& each : tensors_in(value.toListRef())) found.push_back(each);
  }
  return found;
}

// ---- CUDA's rules ----

// The host must read these results, or their sizes.
const Names READS = {"aten::_local_scalar_dense", "aten::equal",   "aten::nonzero",    "aten::masked_select",
                     "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
                     "aten::bincount",            "aten::_coalesce"};
const Names INDEXING = {"aten::index", "aten::_index_put_impl_"};

bool waits(const std::string& name, const Stack& arguments) {
  if (name == "aten::copy_") {
    const Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
    // A graph would read the host's memory again at each replay, when it is long gone.
    bool blocks = !arguments[2].toBool() || capture;
    return target.is_cpu() != source.is_cpu() && target.numel() && blocks;
  }
  if (INDEXING.count(name)) {
    // A mask must be counted, and what lies on the host is copied over, as the 0 of `x[rows] = 0` is.
    for (const Tensor& index : tensors_in(arguments[1]))
      if (index.scalar_type() == at::kBool || (index.is_cpu() && index.dim())) return true;
    return name == "aten::_index_put_impl_" && arguments[2].toTensor().is_cpu();
  }
  return READS.count(name) || (name == "aten::repeat_interleave" && arguments.back().isNone());
}

void wait_for_device(const std::string& cause) {
  if (listener) listener("wait", cause.c_str());
  TORCH_CHECK(!capture, cause, " is not permitted while a stream is capturing");
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation: ", cause);
}

Device device_of(const std::string& name, const Stack& arguments) {
  std::optional<Device> device;
  for (size_t i = 0; i < arguments.size(); i++) {
    if (arguments[i].isDevice() && arguments[i].toDevice().has_index()) device = arguments[i].toDevice();
    bool may_differ = name == "aten::copy_" || name == "aten::_has_compatible_shallow_copy_type" ||
                      (i == 1 && INDEXING.count(name));
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      if (tensor.is_cuda() && !device) device = tensor.device();
      TORCH_CHECK(may_differ || tensor.device() == device || (tensor.is_cpu() && !tensor.dim()),
                  "Expected all tensors to be on the same device, in ", name);
    }
  }
  return device.value_or(Device(c10::kCUDA, current));
}

// Products sum in fp32, as on tensor cores. That is also quick on a CPU with no bf16 units.
const Names PRODUCTS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"};
const Names CONVOLUTIONS = {"aten::convolution", "aten::convolution_backward"};

// Gives the factors the precision in which CUDA multiplies them. Returns the type to round the results to, if any.
std::optional<at::ScalarType> round_factors(const Operator& op, Stack& arguments) {
  const std::string& name = op.schema().name();
  if (!(PRODUCTS.count(name) || CONVOLUTIONS.count(name)) || op.schema().is_mutable()) return std::nullopt;
  at::ScalarType type = arguments[0].toTensor().scalar_type();
  bool is_half = type == at::kBFloat16 || type == at::kHalf;
  bool is_tf32 = type == at::kFloat && CONVOLUTIONS.count(name) &&
                 at::globalContext().allowTF32CuDNN(at::Float32Op::CONV);
  for (IValue& value : arguments) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    Tensor factor = value.toTensor().tensor_data();
    TORCH_CHECK(factor.scalar_type() == type, "The factors of ", name, " must have the same dtype");
    if (is_half) value = factor.to(at::kFloat);
    // TF32 drops the last 13 bits.
    if (is_tf32) value = factor.view(at::kInt).add(1 << 12).bitwise_and(-(1 << 13)).view(at::kFloat);
  }
  return is_half ? std::optional(type) : std::nullopt;
}

void report_collective(const std::string& name, const Stack& arguments) {
  for (const IValue& value : arguments)
    if (value.isCustomClass() && value.type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>()) {
      std::string group = value.toCustomClass<c10d::ProcessGroup>()->getGroupName();
      listener("collective", (name + " in group " + group).c_str());
    }
}

// A collective must end while its tensors are labelled "cpu", and gloo copies some results at each wait.
struct Finished : c10d::Work {
  c10::intrusive_ptr<c10d::Work> work;

  static c10::intrusive_ptr<c10d::Work> of(c10::intrusive_ptr<c10d::Work> work) {
    work->wait();
    auto finished = c10::make_intrusive<Finished>();
    finished->work = work;
    finished->finish();
    return finished;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return work->getFuture(); }
};

// ---- The kernel ----

Stack run_on_host(const Operator& op, Stack stack, Device device, bool is_sparse) {
  std::vector<Tensor> borrowed;
  std::set<c10::TensorImpl*> of_the_host;
  for (const Tensor& tensor : tensors_in(stack))
    tensor.is_cuda() ? borrowed.push_back(tensor) : void(of_the_host.insert(tensor.unsafeGetTensorImpl()));
  for (const Tensor& tensor : borrowed) label(tensor, HOST);
  for (IValue& value : stack) {
    if (value.isDevice()) value = HOST;
    if (value.isStorage()) label(value.toStorage(), HOST);
  }
  bool was_in_kernel = std::exchange(in_kernel, true);
  auto give_back = c10::make_scope_exit([&] {
    for (const Tensor& tensor : borrowed) label(tensor, device);
    in_kernel = was_in_kernel;
  });

  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  auto rounded = round_factors(op, stack);
  op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), &stack);
  for (IValue& result : stack) {
    if (rounded && result.toTensor().defined()) result = result.toTensor().to(*rounded);
    if (result.isCustomClass()) result = Finished::of(result.toCustomClass<c10d::Work>());
  }
  for (const Tensor& result : tensors_in(stack))
    if (!of_the_host.count(result.unsafeGetTensorImpl())) borrowed.push_back(result);
  return stack;
}

void run(const Operator& op, c10::DispatchKeySet keys, Stack* stack) {
  const std::string& name = op.schema().name();
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Device device = device_of(name, arguments);
  used_devices |= 1 << device.index();
  if (!in_kernel && waits(name, arguments)) wait_for_device(name);
  if (listener && name.starts_with("c10d::")) report_collective(name, arguments);
  bool is_sparse = keys.has(DispatchKey::Sparse) && op.hasComputedKernelForDispatchKey(DispatchKey::SparseCPU);
  Stack results = run_on_host(op, arguments, device, is_sparse);
  if (capture && !in_kernel) capture->push_back({op, arguments, results});
  stack->insert(stack->end(), results.begin(), results.end());
}

bool only_allocates_or_views(const Operator& op) {
  const auto& schema = op.schema();
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return schema.name().starts_with("aten::empty") || schema.name() == "aten::resize_" || (alias && !alias->isWrite());
}

}  // namespace

// torch looks this up once, as it is imported.
namespace at {
static RegistererCUDAHooksRegistry hooks("CUDAHooks", CUDAHooksRegistry(),
                                         RegistererCUDAHooksRegistry::DefaultCreator<Hooks>);
}

// ---- For Python ----

extern "C" {

void install() {
  // The collectives have CUDA kernels already, and torch would warn of each that is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, c10::GetCPUAllocator());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (!op || !op->hasSchema() || !(name.name.starts_with("aten::") || name.name.starts_with("c10d::"))) continue;
    auto add = [&](DispatchKey key) {
      auto kernel = c10::KernelFunction::makeFromBoxedFunction<&run>();
      new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, key, kernel, std::nullopt, nullptr, __FILE__));
    };
    // These have one kernel for all devices, which would call code that the CPU build lacks.
    bool is_shared = name.overload_name.empty() && (name.name == "aten::copy_" || CONVOLUTIONS.count(name.name));
    if (is_shared || op->hasKernelForDispatchKey(DispatchKey::CPU)) add(DispatchKey::CUDA);
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) add(DispatchKey::SparseCUDA);
  }
}

int device_count() { return DEVICES; }
int get_device() { return current; }
void set_device(int index) { current = index; }
void use_device() { used_devices |= 1 << current; }
bool has_used(int index) { return used_devices >> index & 1; }
void forbid_waits(bool forbids) { waits_are_errors = forbids; }
bool are_waits_forbidden() { return waits_are_errors || capture; }
void set_listener(decltype(listener) function) { listener = function; }

Graph* begin_capture() { return capture = new Graph; }
void end_capture() { capture = nullptr; }
bool is_capturing() { return capture; }
void delete_graph(Graph* graph) { delete graph; }

// The recorded kernels again, on the recorded memory. No Python runs, so what it decided stays as it was.
void replay(Graph* graph) {
  c10::InferenceMode no_autograd;
  for (const Launch& launch : *graph) {
    if (only_allocates_or_views(launch.op)) continue;
    Device device = device_of(launch.op.schema().name(), launch.arguments);
    auto fresh = tensors_in(run_on_host(launch.op, launch.arguments, device, false));
    auto places = tensors_in(launch.results);
    for (size_t i = 0; i < fresh.size(); i++)
      if (fresh[i].const_data_ptr() != places[i].const_data_ptr()) places[i].copy_(fresh[i].view_as(places[i]));
  }
}
}
