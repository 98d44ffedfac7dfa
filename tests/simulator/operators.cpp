// Runs torch's CUDA operators as their CPU twins on the same memory, under the rules that hold on a card.
//
// Tensors, the caching allocator, streams, graphs and copies to and from the host are torch's own CUDA code.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <set>

#include "device/calls.h"

namespace simulator {
namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = std::set<std::string>;

// These launch no kernel of their own, so their real CUDA code runs. So does that of views.
const Names REAL = {
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "is_set_to",
    "record_stream",
    "_local_scalar_dense",
    "_efficientzerotensor",
    "is_pinned",
    "_pin_memory",
    "as_strided_",
    "_fused_sdp_choice",
    "_to_sparse",
    "_to_sparse_csr",
};
// These have no CUDA kernel in the dispatcher. They launch one themselves, or call one whose shapes cannot be inferred.
const Names LAUNCH_DIRECTLY = {"copy_", "sum", "convolution", "convolution_backward"};
// Their second argument lists indices, which may be on the host.
const Names INDEXING = {"index", "_index_put_impl_"};

std::string name_of(const c10::OperatorName& name) { return name.name.substr(name.name.rfind(':') + 1); }

void checked(const std::function<void()>& body) {
    const Status status = call(body);
    TORCH_CHECK(status == SUCCESS, "CUDA error: ", message_of(status));
}

// The value with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
    return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
    std::vector<Tensor> found;
    for (const IValue& value : values) map_tensors(value, [&](const Tensor& each) { return found.emplace_back(each); });
    return found;
}

// A tensor with the layout of another, over memory that it does not own. With no memory it is a meta tensor.
Tensor laid_out_like(const Tensor& tensor, std::optional<char*> bytes) {
    const size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    Tensor twin;
    if (!bytes) {
        twin = at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    } else {
        // An out= tensor without elements may be resized.
        at::Allocator* allocator = size ? nullptr : c10::GetCPUAllocator();
        c10::Storage storage({}, size, at::DataPtr(*bytes, at::kCPU), allocator, allocator);
        twin = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU, tensor.dtype());
        twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    }
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
    return twin;
}

// Below this guard an operator is the plain CPU kernel, whatever modes the thread is in.
c10::impl::ForceDispatchKeyGuard plain_kernels() {
    const c10::DispatchKeySet excluded = c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    return {c10::DispatchKeySet(c10::DispatchKey::BackendSelect), excluded | c10::autocast_dispatch_keyset};
}

// One call of an operator. It holds no CUDA tensor, as a launch on a card holds none.
class HostCall {
  public:
    HostCall(const OperatorHandle& op, const Stack& given, c10::Device device) : op(op) {
        const auto& declared = op.schema().arguments();
        for (size_t index = 0; index < given.size(); ++index) {
            const bool writes = declared[index].alias_info() && declared[index].alias_info()->isWrite();
            arguments.push_back(map_tensors(given[index], [&](const Tensor& each) { return on_host(each, writes); }));
            if (given[index].isDevice()) arguments.back() = c10::Device(at::kCPU);
            if (declared[index].name() == "generator") {
                random_state = advance_generator(given[index], device);
                generator_at = index;
            }
        }
    }

    // The CPU's view of a tensor's memory. A launch takes the value of a number on the host at once.
    Tensor on_host(const Tensor& tensor, bool writes) {
        if (!tensor.is_cuda()) return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
        if (!tensor.numel()) return laid_out_like(tensor, nullptr);
        const Address start = Address(tensor.const_data_ptr());
        char* bytes = nullptr;
        checked([&] {
            const Segment* segment = memory::find(start);
            bytes = segment ? segment->bytes + (start - segment->start) : Footprint(0, 0).touch(start, 1, writes);
        });
        Tensor twin = laid_out_like(tensor, bytes);
        accesses.push_back({start, twin.storage().nbytes(), writes});
        return twin;
    }

    void touch(Footprint& footprint) const {
        for (const Access& access : accesses) footprint.touch(access.start, access.size, access.writes);
    }

    // Only a captured call needs the footprint, through which it reads the generator's state at each replay.
    Stack compute(Footprint* footprint) const {
        const auto guard = plain_kernels();
        Stack stack = arguments;
        if (generator_at) stack[*generator_at] = seeded_generator(footprint);
        op.callBoxed(stack);
        return stack;
    }

    const OperatorHandle op;
    Stack arguments;

  private:
    struct Access {
        Address start;
        size_t size;
        bool writes;
    };

    static at::PhiloxCudaState advance_generator(const IValue& given, c10::Device device) {
        const std::optional<at::Generator> chosen = given.toOptional<at::Generator>();
        const at::Generator& fallback = at::cuda::detail::getDefaultCUDAGenerator(device.index());
        auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(chosen, fallback);
        const std::lock_guard guard(generator->mutex_);
        return generator->philox_cuda_state(4);
    }

    at::Generator seeded_generator(Footprint* footprint) const {
        const auto value_of = [&](const auto& word) -> uint64_t {
            if (!random_state.captured_) return word.val;
            return *reinterpret_cast<uint64_t*>(footprint->touch(Address(word.ptr), sizeof(uint64_t), false));
        };
        const uint64_t offset = value_of(random_state.offset_) + random_state.offset_intragraph_;
        // The CPU's generator takes 32 bits of a seed, so both words are hashed into them.
        constexpr uint64_t ODD = 0x9E3779B97F4A7C15;
        return at::detail::createCPUGenerator((value_of(random_state.seed_) * ODD + offset) * ODD >> 32);
    }

    std::vector<Access> accesses;
    std::optional<size_t> generator_at;
    at::PhiloxCudaState random_state;
};

// The one device of the call's tensors. Numbers that are only read may be on the host, and so may indices.
c10::Device common_device(const OperatorHandle& op, const Stack& given) {
    const std::string name = name_of(op.operator_name());
    std::optional<c10::Device> device;
    for (const Tensor& tensor : tensors_in(given))
        if (tensor.is_cuda() && !device) device = tensor.device();
    for (size_t index = 0; index < given.size(); ++index) {
        const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
        for (const Tensor& tensor : tensors_in(given[index])) {
            const bool is_number = name == "cat" ? tensor.sizes() == at::IntArrayRef{0} : !tensor.dim() && !alias;
            const bool may_be_on_host = INDEXING.count(name) && index < 2 ? index == 1 : is_number;
            TORCH_CHECK(
                !device || tensor.device() == *device || (tensor.is_cpu() && may_be_on_host),
                "Expected all tensors to be on the same device, but ",
                name,
                " got ",
                *device,
                " and ",
                tensor.device()
            );
        }
    }
    return device.value_or(c10::Device(at::kCUDA, c10::cuda::current_device()));
}

// Whether the host waits for the device in this call: to learn a size or a value, or to upload indices.
bool synchronizes(const OperatorHandle& op, const Stack& given) {
    const std::string name = name_of(op.operator_name());
    if (INDEXING.count(name)) {
        const std::vector<Tensor> indices = tensors_in(given[1]);
        const auto is_mask = [](const Tensor& index) {
            return index.dtype() == at::kBool || index.dtype() == at::kByte;
        };
        const bool fills = name != "index" && given[2].toTensor().is_cpu() && !given[3].toBool();
        const bool is_masked_fill = fills && indices.size() == 1 && is_mask(indices[0]);
        return std::any_of(indices.begin(), indices.end(), [&](const Tensor& index) {
            return index.is_cpu() || (is_mask(index) && !is_masked_fill);
        });
    }
    if (name == "repeat_interleave") return given.back().isNone();
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// The arguments that the call writes to.
Stack written_by(const OperatorHandle& op, const Stack& arguments) {
    Stack written;
    for (size_t index = 0; index < arguments.size(); ++index)
        if (op.schema().arguments()[index].alias_info()) written.push_back(arguments[index]);
    return written;
}

// Runs the call on meta tensors, for the shapes of results that are not computed yet. `arguments` become its own.
Stack infer_results(const OperatorHandle& op, Stack& arguments) {
    const auto guard = plain_kernels();
    for (IValue& argument : arguments) {
        if (argument.isGenerator()) argument = IValue();
        if (argument.isDevice()) argument = c10::Device(at::kMeta);
        argument = map_tensors(argument, [](const Tensor& tensor) {
            return tensor.is_cuda() ? laid_out_like(tensor, std::nullopt) : tensor;
        });
    }
    Stack stack = arguments;
    op.callBoxed(stack);
    return stack;
}

// The argument that a result is, if the schema says that it is one.
std::optional<size_t> argument_returned(const c10::FunctionSchema& schema, size_t result) {
    const c10::AliasInfo* alias = schema.returns()[result].alias_info();
    for (size_t index = 0; alias && index < schema.arguments().size(); ++index)
        if (const c10::AliasInfo* own = schema.arguments()[index].alias_info(); own && *own == *alias) return index;
    return std::nullopt;
}

// A call that runs now is computed first, since that gives the shapes of its results. One that runs later, in a graph
// or behind a busy GPU, has them inferred. Either way the work that is submitted checks the accesses, and fills the
// results.
void run_on_host(const OperatorHandle& op, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const Stack given = torch::jit::pop(*stack, schema.arguments().size());
    const c10::Device device = common_device(op, given);
    const c10::cuda::CUDAGuard on_device(device);
    const cudaStream_t handle = c10::cuda::getCurrentCUDAStream();
    const bool waits = synchronizes(op, given);
    if (waits) c10::cuda::stream_synchronize(handle);
    bool is_deferred = false;
    checked([&] { is_deferred = !waits && streams::defers(streams::of(handle, device.index())); });

    const std::vector<Tensor> written = tensors_in(written_by(op, given));
    const auto is_empty = [](const Tensor& tensor) { return !tensor.numel(); };
    const auto is_fresh = [](const c10::Argument& result) { return !result.alias_info(); };
    const bool has_new_shapes = std::any_of(written.begin(), written.end(), is_empty) ||
                                std::any_of(schema.returns().begin(), schema.returns().end(), is_fresh);

    std::optional<HostCall> call;
    Stack twins = given, results(schema.returns().size());
    if (!is_deferred) {
        twins = call.emplace(op, given, device).arguments;
        results = call->compute(nullptr);
    } else if (has_new_shapes) {
        results = infer_results(op, twins);
    }

    std::vector<std::pair<Tensor, Tensor>> resized;  // Each out= tensor that was empty, and what was computed for it.
    const std::vector<Tensor> written_twins = tensors_in(written_by(op, twins));
    for (size_t index = 0; index < written.size(); ++index) {
        if (written[index].sizes() == written_twins[index].sizes()) continue;
        written[index].resize_(written_twins[index].sizes());
        if (!is_deferred) resized.emplace_back(call->on_host(written[index], true), written_twins[index]);
    }
    if (is_deferred) call.emplace(op, given, device);

    Stack targets(results.size());  // The CPU's views of the results that are new tensors.
    for (size_t index = 0; index < results.size(); ++index) {
        if (const auto argument = argument_returned(schema, index)) {
            stack->push_back(given[*argument]);
            continue;
        }
        stack->push_back(map_tensors(results[index], [&](const Tensor& result) {
            return at::empty_like(result, result.options().device(device));
        }));
        targets[index] = map_tensors(stack->back(), [&](const Tensor& tensor) { return call->on_host(tensor, true); });
    }

    const Stack computed = is_deferred ? Stack() : results;
    const auto run = [call = *call, is_deferred, computed, targets, resized](Footprint& footprint) {
        call.touch(footprint);
        const Stack values = is_deferred ? call.compute(&footprint) : computed;
        const auto guard = plain_kernels();
        for (const auto& [target, value] : resized) target.copy_(value);
        for (size_t index = 0; index < targets.size(); ++index) {
            const std::vector<Tensor> to = tensors_in(targets[index]), from = tensors_in(values[index]);
            for (size_t each = 0; each < std::min(to.size(), from.size()); ++each) to[each].copy_(from[each]);
        }
    };
    const Work work{Work::OPERATOR, name_of(op.operator_name()), run};
    checked([&] { streams::submit(streams::of(handle, device.index()), work); });
}

// Between devices, torch's own code needs only the runtime's copies, and copies within a device.
void copy(const OperatorHandle& op, Stack* stack) {
    Tensor target = torch::jit::peek(*stack, 0, 3).toTensor();
    const Tensor source = torch::jit::peek(*stack, 1, 3).toTensor();
    if (target.device() == source.device()) return run_on_host(op, stack);
    at::native::copy_(target, source, torch::jit::pop(*stack).toBool());
    torch::jit::drop(*stack, 1);
}

// Unlike the other operators on lists, this one takes tensors of several devices.
void copy_each(const OperatorHandle&, Stack* stack) {
    const Stack given = torch::jit::pop(*stack, 3);
    const std::vector<Tensor> targets = tensors_in(given[0]), sources = tensors_in(given[1]);
    TORCH_CHECK(targets.size() == sources.size(), "Tensor lists must have the same number of tensors");
    for (size_t index = 0; index < targets.size(); ++index) targets[index].copy_(sources[index], given[2].toBool());
}

bool is_replaced(const OperatorHandle& op) {
    const std::string name = name_of(op.operator_name());
    if (op.operator_name().getNamespace() != "aten" || REAL.count(name)) return false;
    for (const c10::Argument& result : op.schema().returns())
        if (result.alias_info() && !result.alias_info()->isWrite()) return false;
    return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || LAUNCH_DIRECTLY.count(name);
}

void replace_operators() {
    struct : c10::WarningHandler {
        void process(const c10::Warning&) override {}  // Torch warns of each kernel that is overridden.
    } silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    auto& dispatcher = c10::Dispatcher::singleton();
    auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // Destroying one would undo it.
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
        const std::optional<OperatorHandle> op = dispatcher.findSchema(name);
        if (!op || !is_replaced(*op)) continue;
        using Kernel = c10::KernelFunction;
        Kernel kernel = name_of(name) == "copy_"            ? Kernel::makeFromBoxedFunction<copy>()
                        : name_of(name) == "_foreach_copy_" ? Kernel::makeFromBoxedFunction<copy_each>()
                                                            : Kernel::makeFromBoxedFunction<run_on_host>();
        registrations.push_back(
            dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "simulator")
        );
    }
}

// Learns where each tensor begins and ends, and when it is freed.
void watch_allocator() {
    c10::cuda::CUDACachingAllocator::init(capabilities().size());
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
        using Entry = std::decay_t<decltype(entry)>;
        const Address start = entry.addr_;
        call([&] {
            if (entry.action_ == Entry::SEGMENT_ALLOC) {
                Segment& segment = *memory::find(start);
                segment.is_split = true;
                segment.in_graph_pool = bool(streams::of(entry.stream_, entry.device_).end.capture);
                if constexpr (requires { entry.mempool_; })
                    segment.in_graph_pool = entry.mempool_ != c10::cuda::MempoolId_t{};
            } else if (entry.action_ == Entry::ALLOC) {
                const uint64_t serial = streams::next_tensor_serial();
                streams::in_turn([start, size = entry.size_, serial] { memory::add_tensor(start, size, serial); });
            } else if (entry.action_ == Entry::FREE_REQUESTED) {
                streams::in_turn([start] { memory::remove_tensor(start); });
            }
        });
    });
}

}  // namespace
}  // namespace simulator

extern "C" {

void simulator_replace_operators() { simulator::replace_operators(); }
void simulator_watch_allocator() { simulator::watch_allocator(); }

void simulator_keep_busy() {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    const cudaStream_t handle = stream;
    simulator::call([&] { simulator::streams::keep_busy(simulator::streams::of(handle, stream.device_index())); });
}

}  // extern "C"
