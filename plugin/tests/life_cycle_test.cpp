// Takes a built plugin library through the calls that TensorRT documents, in its order. The
// library and this test may have been compiled against different releases' headers.
//   life_cycle_test path/to/libgrid_sample_5d_plugin.so
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstring>
#include <memory>
#include <string>

#include "support.h"

namespace {

using namespace nvinfer1;
using Plugin = std::unique_ptr<IPluginV3>;

// The plugin has only to pass these along, so they have nothing behind them.
struct Expression : IDimensionExpr {};
struct Expressions : IExprBuilder {};

IPluginV3OneBuild& for_build(const Plugin& plugin) {
    auto* found = plugin->getCapabilityInterface(PluginCapabilityType::kBUILD);
    REQUIRE(found && found->getInterfaceInfo().kind == std::string("PLUGIN_V3ONE_BUILD"));
    return *static_cast<IPluginV3OneBuild*>(found);
}

IPluginV3OneRuntime& for_run(const Plugin& plugin) {
    auto* found = plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME);
    REQUIRE(found && found->getInterfaceInfo().kind == std::string("PLUGIN_V3ONE_RUNTIME"));
    return *static_cast<IPluginV3OneRuntime*>(found);
}

Plugin create(IPluginCreatorV3One& creator, const std::vector<PluginField>& fields,
              TensorRTPhase phase = TensorRTPhase::kBUILD) {
    PluginFieldCollection collection;
    collection.nbFields = int32_t(fields.size());
    collection.fields = fields.data();
    return Plugin(creator.createPlugin("warp", &collection, phase));
}

// As the ONNX parser passes a string: with no terminator counted.
PluginField text(const char* name, const char* value) {
    return {name, value, PluginFieldType::kCHAR, int32_t(std::strlen(value))};
}

Dims dims(int64_t a, int64_t b, int64_t c, int64_t d, int64_t e) { return {5, {a, b, c, d, e}}; }

PluginTensorDesc tensor(Dims shape, DataType type, TensorFormat format = TensorFormat::kLINEAR) {
    return {shape, type, format, 1.f};
}

IPluginCreatorV3One& load(const char* path) {
    void* library = dlopen(path, RTLD_NOW);
    if (!library) std::puts(dlerror());
    REQUIRE(library);
    auto set_finder = reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"));
    auto get = reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(
        dlsym(library, "getCreators"));
    REQUIRE(set_finder && get);
    set_finder(nullptr);
    int32_t count = 0;
    IPluginCreatorInterface* creator = get(count)[0];
    REQUIRE(count == 1 && creator->getInterfaceInfo().kind == std::string("PLUGIN CREATOR_V3ONE"));
    return *static_cast<IPluginCreatorV3One*>(creator);
}

void check_refusals(IPluginCreatorV3One& creator) {
    const int32_t two = 2;
    REQUIRE(create(creator, {}));
    REQUIRE(!create(creator, {text("mode", "cubic")}));
    REQUIRE(!create(creator, {text("padding_mode", "wrap")}));
    REQUIRE(!create(creator, {text("paddin_mode", "zeros")}));
    REQUIRE(!create(creator, {{"mode", &two, PluginFieldType::kINT32, 1}}));
    REQUIRE(!create(creator, {{"align_corners", &two, PluginFieldType::kINT32, 1}}));
    REQUIRE(!create(creator, {{"align_corners", nullptr, PluginFieldType::kINT32, 1}}));

    const Plugin plugin = create(creator, {});
    const Dims volume = dims(2, 3, 4, 5, 6), grid = dims(2, 4, 5, 6, 3);
    const Dims bad[][2] = {{volume, dims(2, 4, 5, 6, 2)},
                           {volume, dims(1, 4, 5, 6, 3)},
                           {{4, {2, 3, 4, 5}}, grid},
                           {dims(2, 3, 0, 5, 6), grid}};
    for (const auto& shapes : bad) {
        const PluginTensorDesc inputs[] = {tensor(shapes[0], DataType::kFLOAT),
                                           tensor(shapes[1], DataType::kFLOAT)};
        REQUIRE(for_run(plugin).onShapeChange(inputs, 2, inputs, 1) != 0);
    }
    DataType output, integers[] = {DataType::kINT32, DataType::kFLOAT};
    REQUIRE(for_build(plugin).getOutputDataTypes(&output, 1, integers, 2) != 0);
}

// The builder's part. Returns the workspace that the plugin asks for.
size_t build(IPluginV3OneBuild& plugin, DataType type, TensorFormat format) {
    DataType output_type{}, types[] = {type, DataType::kFLOAT};
    REQUIRE(plugin.getNbOutputs() == 1 && plugin.getNbTactics() == 0);
    REQUIRE(plugin.getOutputDataTypes(&output_type, 1, types, 2) == 0 && output_type == type);

    Expression sizes[2][5];
    Expressions expressions;
    DimsExprs inputs[2] = {{5, {}}, {5, {}}}, output{};
    for (int i = 0; i < 10; ++i) inputs[i / 5].d[i % 5] = &sizes[i / 5][i % 5];
    REQUIRE(plugin.getOutputShapes(inputs, 2, nullptr, 0, &output, 1, expressions) == 0);
    REQUIRE(output.nbDims == 5 && output.d[0] == &sizes[0][0] && output.d[1] == &sizes[0][1]);
    for (int axis = 2; axis < 5; ++axis) REQUIRE(output.d[axis] == &sizes[1][axis - 1]);

    const bool linear = format == TensorFormat::kLINEAR;
    const Dims small = dims(1, linear ? 1 : 20, 1, 1, 1), large = dims(2, 20, 24, 25, 26);
    const PluginTensorDesc open = tensor(dims(-1, linear ? -1 : 20, -1, -1, -1), type, format);
    DynamicPluginTensorDesc tensors[] = {
        {open, small, large, large},
        {tensor(dims(-1, -1, -1, -1, 3), DataType::kFLOAT), dims(1, 0, 1, 1, 3),
         dims(2, 30, 30, 30, 3), dims(2, 30, 30, 30, 3)},
        {open, small, dims(2, 20, 30, 30, 30), large}};
    for (int position = 0; position < 3; ++position) {
        PluginTensorDesc& asked = tensors[position].desc;
        const PluginTensorDesc right = asked;
        const DataType other = right.type == DataType::kHALF ? DataType::kFLOAT : DataType::kHALF;
        asked.type = position == 0 ? DataType::kINT8 : other;
        REQUIRE(!plugin.supportsFormatCombination(position, tensors, 2, 1));
        asked = right;
        // Not for the grid, nor for changing channels, nor for another type than its own.
        for (TensorFormat wrong :
             {TensorFormat::kDHWC8, TensorFormat::kDHWC, TensorFormat::kCDHW32}) {
            asked.format = wrong;
            REQUIRE(wrong == right.format ||
                    !plugin.supportsFormatCombination(position, tensors, 2, 1));
        }
        asked = right;
        REQUIRE(plugin.supportsFormatCombination(position, tensors, 2, 1));
    }
    REQUIRE(plugin.configurePlugin(tensors, 2, tensors + 2, 1) == 0);
    const size_t workspace = plugin.getWorkspaceSize(tensors, 2, tensors + 2, 1);
    const size_t channels = format == TensorFormat::kDHWC8 ? 24 : 20;
    const size_t volume = 2 * channels * 24 * 25 * 26 * (type == DataType::kFLOAT ? 4 : 2);
    REQUIRE(volume <= workspace && workspace <= 2 * volume);
    return workspace;
}

// What an engine keeps of a plugin is a copy of its fields. The plugin itself is gone by then.
Plugin reload(IPluginCreatorV3One& creator, Plugin plugin) {
    const PluginFieldCollection* given = for_run(plugin).getFieldsToSerialize();
    std::vector<PluginField> fields(given->fields, given->fields + given->nbFields);
    std::vector<std::string> names(fields.size());
    std::vector<std::vector<char>> values(fields.size());
    for (size_t i = 0; i < fields.size(); ++i) {
        const auto* data = static_cast<const char*>(fields[i].data);
        const int element = fields[i].type == PluginFieldType::kCHAR ? 1 : 4;
        values[i].assign(data, data + fields[i].length * element);
        names[i] = fields[i].name;
        fields[i].name = names[i].c_str();
        fields[i].data = values[i].data();
    }
    plugin.reset();
    return create(creator, fields, TensorRTPhase::kRUNTIME);
}

// One context's part: several shapes in turn, each enqueued and then captured and replayed.
void run(IPluginV3OneRuntime& plugin, DataType type, TensorFormat format, gs5d_problem p,
         size_t workspace_bytes) {
    Memory workspace(workspace_bytes);
    cudaStream_t stream;
    REQUIRE(cudaStreamCreate(&stream) == cudaSuccess && plugin.setTactic(0) == 0);
    const int64_t shapes[][8] = {{2, 20, 24, 25, 26, 21, 22, 23},
                                 {1, 1, 1, 1, 1, 2, 3, 4},
                                 {2, 5, 23, 9, 25, 30, 30, 30},
                                 {1, 3, 4, 5, 6, 0, 2, 2}};
    for (const auto& s : shapes) {
        const bool last = format != TensorFormat::kLINEAR;
        const int64_t channels = last ? 20 : s[1];
        p.batch = s[0], p.depth = s[2], p.height = s[3], p.width = s[4];
        p.channels = format == TensorFormat::kDHWC8 ? 24 : channels;
        p.points = s[5] * s[6] * s[7];
        Trial trial(p, false, last, last);
        const PluginTensorDesc in[] = {tensor(dims(s[0], channels, s[2], s[3], s[4]), type, format),
                                       tensor(dims(s[0], s[5], s[6], s[7], 3), DataType::kFLOAT)},
                               out = tensor(dims(s[0], channels, s[5], s[6], s[7]), type, format);
        const void* inputs[] = {trial.volume.address, trial.grid.address};
        const auto enqueue = [&] {
            return plugin.enqueue(in, &out, inputs, &trial.output.address, workspace.address,
                                  stream);
        };
        REQUIRE(plugin.onShapeChange(in, 2, &out, 1) == 0);
        REQUIRE(enqueue() == 0 && trial.check());

        cudaGraph_t graph;
        cudaGraphExec_t ready;
        REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
        REQUIRE(enqueue() == 0 && cudaStreamEndCapture(stream, &graph) == cudaSuccess);
        REQUIRE(cudaGraphInstantiateWithFlags(&ready, graph, 0) == cudaSuccess);
        REQUIRE(cudaGraphLaunch(ready, stream) == cudaSuccess && trial.check());
        cudaGraphExecDestroy(ready);
        cudaGraphDestroy(graph);
    }
    cudaStreamDestroy(stream);
}

}  // namespace

int main(int count, char** arguments) {
    REQUIRE(count == 2);
    IPluginCreatorV3One& creator = load(arguments[1]);
    REQUIRE(creator.getFieldNames()->nbFields == 3);
    check_refusals(creator);

    const char *modes[] = {"linear", "nearest"}, *paddings[] = {"zeros", "border", "reflection"};
    const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kBF16};
    for (int32_t i = 0; i < 24; ++i) {
        gs5d_problem p{};
        p.volume_type = i / 4 % 3, p.mode = i % 2, p.align_corners = i / 2 % 2, p.padding = i % 3;
        const DataType type = types[p.volume_type];
        const TensorFormat format = i < 12          ? TensorFormat::kLINEAR
                                    : p.volume_type ? TensorFormat::kDHWC8
                                                    : TensorFormat::kDHWC;
        Plugin parsed =
            create(creator, {text("mode", modes[p.mode]),
                             text("padding_mode", paddings[p.padding]),
                             {"align_corners", &p.align_corners, PluginFieldType::kINT32, 1}});
        REQUIRE(parsed);
        auto* core = static_cast<IPluginV3OneCore*>(
            parsed->getCapabilityInterface(PluginCapabilityType::kCORE));
        REQUIRE(std::string(core->getPluginName()) == creator.getPluginName());
        REQUIRE(std::string(core->getPluginVersion()) == creator.getPluginVersion());
        REQUIRE(std::string(core->getPluginNamespace()) == creator.getPluginNamespace());

        Plugin building(parsed->clone());
        parsed.reset();
        const size_t workspace = build(for_build(building), type, format);
        Plugin loaded = reload(creator, std::move(building));
        REQUIRE(loaded);
        Plugin cloned(loaded->clone());
        loaded.reset();
        const Plugin attached(for_run(cloned).attachToContext(nullptr));
        cloned.reset();
        const std::string settings = std::string(modes[p.mode]) + " " + paddings[p.padding] +
                                     " align_corners=" + std::to_string(p.align_corners);
        REQUIRE(attached && for_build(attached).getMetadataString() == settings);
        if (has_gpu()) run(for_run(attached), type, format, p, workspace);
    }
    std::printf("TensorRT %d.%d's headers: %s\n", NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR,
                has_gpu() ? "passed" : "passed up to enqueue, which needs a GPU");
    return has_gpu() ? 0 : kNoGpu;
}
