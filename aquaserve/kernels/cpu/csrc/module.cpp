// The Python module. Binding a kernel's arguments gives an Op, which can be run now or replayed later.
// Tensors are taken by address, so nothing here links torch, and their owners must keep them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <mutex>
#include <tuple>

#include "kernels.h"
#include "pool.h"
#include "shared_sum.h"

namespace nb = nanobind;
using nb::handle;

namespace aquaserve {
namespace {

using Op = std::function<void(int rows)>;

template <class T>
struct As {};
template <class T>
T convert(handle value) {
    return read(value, As<T>{});
}

// A Python value that turns into whichever argument or field it initializes.
struct Any {
    nb::object value;
    template <class T>
    operator T() const {
        return convert<T>(value);
    }
    Any operator[](const char* name) const { return {value.attr(name)}; }
    int size(int dimension) const { return nb::cast<int>(value.attr("size")(dimension)); }
    ptrdiff_t stride(int dimension) const { return nb::cast<ptrdiff_t>(value.attr("stride")(dimension)); }
};
Any any(handle value) { return {nb::borrow(value)}; }

template <class T>
std::enable_if_t<std::is_arithmetic_v<T>, T> read(handle h, As<T>) {
    return nb::cast<T>(h);
}
template <class T>
T* read(handle h, As<T*>) {
    return h.is_none() ? nullptr : reinterpret_cast<T*>(nb::cast<uintptr_t>(h.attr("data_ptr")()));
}
ExpertInput read(handle h, As<ExpertInput>) { return ExpertInput(nb::cast<int>(nb::int_(h))); }
Activation read(handle h, As<Activation>) { return Activation(nb::cast<int>(nb::int_(h))); }
Grid read(handle h, As<Grid>) { return h.is_none() ? Grid::None : Grid(nb::cast<int>(nb::int_(h))); }
Dtype read(handle h, As<Dtype>) {
    const std::string name = nb::str(h).c_str();
    if (name == "torch.float32") return Dtype::Float32;
    if (name == "torch.float16") return Dtype::Float16;
    if (name == "torch.bfloat16") return Dtype::BFloat16;
    throw nb::type_error(("no CPU kernel takes " + name).c_str());
}
Rows read(handle h, As<Rows>) {
    if (h.is_none()) return {};
    const Any x = any(h);
    if (Dtype(x["dtype"]) != Dtype::Float32 || (x.size(1) > 1 && x.stride(1) != 1))
        throw nb::type_error("activations must be fp32, with contiguous rows");
    return {convert<float*>(h), x.stride(0), x.size(1)};
}
Gate read(handle h, As<Gate>) {
    if (h.is_none() || nb::cast<int>(h.attr("ndim")) == 2) return {convert<Rows>(h), 0};
    return {convert<Rows>(h.attr("select")(1, 0)), any(h).stride(1)};
}
Arena read(handle h, As<Arena>) { return {convert<uint8_t*>(h), any(h).stride(0)}; }
Matrix read(handle h, As<Matrix>) {
    const Any m = any(h), data = m["data"];
    const ptrdiff_t panel_bytes = data.stride(1) * int(data["itemsize"]);
    return {data,         data["dtype"], m["bias"],  data.size(0),    data.size(1),   m["outputs"],
            m["inputs"],  panel_bytes,   m["gated"], m["activation"], m["scales"],    m["escape_starts"],
            m["escapes"], m["grid"],     m["group"], m["columns"],    m["has_zeros"], m["order"]};
}
Selector read(handle h, As<Selector>) {
    const Any s = any(h);
    return {s["experts"], s["active"], s["by_norm"], s["renormalize"], s["sigmoid"], s["rest_scale"]};
}
NormBounds read(handle h, As<NormBounds>) {
    const Any b = any(h);
    return {b["rest"], b["error"], b["rounding"], b["tolerance"]};
}
Survivors read(handle h, As<Survivors>) { return {any(h)["experts"], any(h)["stopped"]}; }
TopKOutput read(handle h, As<TopKOutput>) { return {any(h)["experts"], any(h)["shares"], any(h)["experts"].size(1)}; }
Dispatch read(handle h, As<Dispatch>) { return {any(h)["pairs"], any(h)["starts"], any(h)["pairs"].size(1)}; }
PartialAttention read(handle h, As<PartialAttention>) { return {any(h)["out"], any(h)["lse"]}; }
template <class T>
Worklist<T> read(handle h, As<Worklist<T>>) {
    return {any(h)["data"], reinterpret_cast<const int32_t*>(uintptr_t(any(h)["count"]["ctypes"]["data"]))};
}
Heads read(handle h, As<Heads>) {
    const Any heads = any(h);
    return {heads["queries"], heads["kv"],     heads["size"],   heads["scale"],
            heads["dtype"],   heads["window"], heads["softcap"]};
}
ExactPages read(handle h, As<ExactPages>) {
    const Any p = any(h);
    return {p["heads"], p["arena"], p["table"], p["table"].size(1), p["slabs_per_block"]};
}
Records read(handle h, As<Records>) {
    const Any r = any(h);
    return {r["heads"], r["arena"], r["scratch"], r["rope"]};
}
IntegerMatrix read(handle h, As<IntegerMatrix>) {
    const Any m = any(h);
    return {m["words"], m["balance"], m["units"], m["balance"].size(0), m["units"].size(0)};
}
Code read(handle h, As<Code>) {
    const Any c = any(h);
    return {c["predict"], c["synthesize"], c["mean"],           c["analyse"],       c["grids"],
            c["widths"],  c["starts"],     c["widths"].size(0), c["grids"].size(1), c["offset"]};
}
LayerCode read(handle h, As<LayerCode>) { return {any(h)["layer"], any(h)["packed_keys"], any(h)["packed_values"]}; }
HotPages read(handle h, As<HotPages>) {
    const Any p = any(h);
    return {p["heads"], p["arena"], p["table"], p["table"].size(1)};
}
HotCode read(handle h, As<HotCode>) {
    const Any c = any(h);
    return {
        c["layer"],     c["keys"]["widths"], c["values"]["widths"], c["key_steps"],         c["value_steps"],
        c["from_keys"], c["mean"],           c["from_queries"],     c["values"]["analyse"], c["values"]["synthesize"],
        c["places"],    c["reach"]};
}
Recurrence read(handle h, As<Recurrence>) {
    const Any r = any(h);
    return {r["delta_rule"], r["key_heads"],     r["heads"],       r["key_size"],
            r["value_size"], r["tile_channels"], r["state_tiles"], r["tiles"]};
}
RecurrentWeights read(handle h, As<RecurrentWeights>) {
    const Any w = any(h);
    return {w["taps"], w["bias"], w["rate"], w["step_bias"], w["skip"]};
}
States read(handle h, As<States>) {
    const Any s = any(h);
    return {s["shape"], s["arena"], s["table"], s["table"].size(1), s["tiles_per_block"]};
}

template <class... Args, size_t... I>
Op make_op(void (*kernel)(int, Args...), const nb::args& given, std::index_sequence<I...>) {
    if (given.size() != sizeof...(Args)) throw nb::type_error("wrong number of arguments");
    return [kernel, args = std::tuple{convert<Args>(given[I])...}](int rows) { kernel(rows, std::get<I>(args)...); };
}

template <class... Args>
void define(nb::class_<Kernels>& type, const char* name, void (*Kernels::*kernel)(int, Args...)) {
    type.def(name, [kernel](const Kernels& kernels, nb::args given) {
        return make_op(kernels.*kernel, given, std::index_sequence_for<Args...>{});
    });
}

// The instruction sets that this CPU has, best first.
nb::dict available() {
    nb::dict found;
#if defined(__x86_64__)
    const bool has_avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
    if (has_vnni && __builtin_cpu_supports("avx512bf16")) found["avx512_bf16"] = Kernels(avx512_bf16);
    if (has_vnni) found["avx512_vnni"] = Kernels(avx512_vnni);
    if (has_avx512) found["avx512"] = Kernels(avx512);
    if (has_avx2) found["avx2"] = Kernels(avx2);
#endif
    found["portable"] = Kernels(portable);
    return found;
}

std::mutex running;  // the pool takes one caller at a time

}  // namespace
}  // namespace aquaserve

NB_MODULE(_native, m) {
    using namespace aquaserve;
    nb::set_leak_warnings(false);  // the kernel tables live until exit
    m.attr("PANEL") = PANEL, m.attr("RUN") = RUN, m.attr("INPUT_NORM") = INPUT_NORM;
    nb::dict rows;
#define ROW(Name) rows[#Name] = Name::FIELDS
    ROW(Segment), ROW(SealedSegment), ROW(RebuildItem), ROW(EncodeItem), ROW(HotEncodeItem), ROW(ExpandItem);
    ROW(StateSegment);
    m.attr("WORK_ROWS") = rows;
    m.def("available", available);
    m.def("threads", threads);
    m.def("set_threads", [](int count) {
        std::lock_guard lock(running);
        set_threads(count);
    });

    nb::class_<Op>(m, "Op")
        .def("__init__",
             [](Op* self, std::vector<Op> ops) {
                 new (self) Op([ops = std::move(ops)](int rows) {
                     for (const Op& op : ops) op(rows);
                 });
             })
        .def("__call__", [](const Op& op, int rows) {
            nb::gil_scoped_release released;
            std::lock_guard lock(running);
            op(rows);
        });

    nb::class_<SharedSum>(m, "SharedSum")
        .def_static("bytes", SharedSum::bytes)
        .def("__init__", [](SharedSum* self, handle memory, int rank,
                            int workers) { new (self) SharedSum(convert<uint8_t*>(memory), rank, workers); })
        .def("__call__", [](const SharedSum& sum, handle x, size_t count) {
            float* values = convert<float*>(x);
            nb::gil_scoped_release released;
            sum(values, count);
        });

    nb::class_<Kernels> kernels(m, "Kernels");
#define KERNEL(name) define(kernels, #name, &Kernels::name)
    KERNEL(embed), KERNEL(copy), KERNEL(rms_norm), KERNEL(linear), KERNEL(gate);
    KERNEL(prune), KERNEL(select), KERNEL(dispatch), KERNEL(grouped_linear), KERNEL(combine);
    KERNEL(rotate_and_store), KERNEL(attend_exact), KERNEL(attend_records), KERNEL(rebuild), KERNEL(encode);
    KERNEL(expand), KERNEL(encode_hot), KERNEL(attend_hot), KERNEL(adjust_logits), KERNEL(draw);
    KERNEL(convolve), KERNEL(scan);
}
