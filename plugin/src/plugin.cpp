// The kernel as a TensorRT IPluginV3.
//
// One binary serves TensorRT 10.3 to 11.x because it touches only the plugin and creator
// interfaces, whose vtables are the same throughout. ILogger's and IPluginRegistry's are not, so
// it never calls them, reports on stderr, and links no TensorRT library.
#include <NvInferRuntime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>
#include <optional>
#include <string_view>

#include "grid_sample_5d.h"

namespace {

using namespace nvinfer1;

constexpr char kName[] = "GridSample5D", kVersion[] = "1", kNamespace[] = "labkit";
// In the order of the C interface's constants, and spelled as in ONNX.
constexpr std::array<std::string_view, 2> kModes{"linear", "nearest"};
constexpr std::array<std::string_view, 3> kPaddings{"zeros", "border", "reflection"};

int32_t refuse(const char* cause) {
    std::fprintf(stderr, "%s: %s\n", kName, cause);
    return 1;
}

struct Settings {
    int32_t mode = GS5D_LINEAR, padding = GS5D_ZEROS, align_corners = 0;
};

template <size_t N>
int32_t choice_in(const PluginField& field, const std::array<std::string_view, N>& choices) {
    if (field.type != PluginFieldType::kCHAR || !field.data || field.length < 0) return -1;
    std::string_view text(static_cast<const char*>(field.data), field.length);
    text = text.substr(0, text.find('\0'));  // Some callers count the terminator.
    const auto found = std::find(choices.begin(), choices.end(), text);
    return found == choices.end() ? -1 : int32_t(found - choices.begin());
}

int32_t flag_in(const PluginField& field) {
    if (!field.data || field.length != 1) return -1;
    int64_t value = -1;
    if (field.type == PluginFieldType::kINT32) value = *static_cast<const int32_t*>(field.data);
    if (field.type == PluginFieldType::kINT64) value = *static_cast<const int64_t*>(field.data);
    return value == 0 || value == 1 ? int32_t(value) : -1;
}

std::optional<Settings> read_settings(const PluginFieldCollection* given) {
    Settings settings;
    for (int32_t i = 0; given && i < given->nbFields; ++i) {
        const PluginField& field = given->fields[i];
        const char* name = field.name ? field.name : "";
        const char* fault = nullptr;
        if (std::string_view(name) == "mode") {
            settings.mode = choice_in(field, kModes);
            if (settings.mode < 0) fault = "takes the string linear or nearest";
        } else if (std::string_view(name) == "padding_mode") {
            settings.padding = choice_in(field, kPaddings);
            if (settings.padding < 0) fault = "takes the string zeros, border or reflection";
        } else if (std::string_view(name) == "align_corners") {
            settings.align_corners = flag_in(field);
            if (settings.align_corners < 0) fault = "takes the integer 0 or 1";
        } else {
            fault = "is unknown; there are mode, padding_mode and align_corners";
        }
        if (fault) {
            std::fprintf(stderr, "%s: the attribute '%s' %s\n", kName, name, fault);
            return std::nullopt;
        }
    }
    return settings;
}

// The settings as TensorRT's fields, which point into this object and so cannot be copied.
class Fields {
  public:
    explicit Fields(Settings settings)
        : align_corners_(settings.align_corners),
          fields_{text("mode", kModes[settings.mode]),
                  text("padding_mode", kPaddings[settings.padding]),
                  {"align_corners", &align_corners_, PluginFieldType::kINT32, 1}} {
        collection_.nbFields = 3;
        collection_.fields = fields_;
    }
    Fields(const Fields&) = delete;
    const PluginFieldCollection* get() const { return &collection_; }

  private:
    static PluginField text(const char* name, std::string_view value) {
        return {name, value.data(), PluginFieldType::kCHAR, int32_t(value.size() + 1)};
    }
    int32_t align_corners_;
    PluginField fields_[3];
    PluginFieldCollection collection_;
};

int32_t kernel_type(DataType type) {
    return type == DataType::kFLOAT  ? GS5D_FP32
           : type == DataType::kHALF ? GS5D_FP16
           : type == DataType::kBF16 ? GS5D_BF16
                                     : -1;
}

TensorFormat channels_last_format(DataType type) {
    return type == DataType::kFLOAT ? TensorFormat::kDHWC : TensorFormat::kDHWC8;
}

// The output has the volume's format.
gs5d_layout layout_of(const gs5d_problem& p, TensorFormat format) {
    const bool last = format != TensorFormat::kLINEAR;
    const int64_t voxels = p.depth * p.height * p.width, x = last ? p.channels : 1;
    return {{p.channels * voxels, last ? 1 : voxels, x * p.height * p.width, x * p.width, x},
            {3 * p.points, 3, 1},
            last};
}

// A size of -1 is not known yet, and passes.
int32_t check_shapes(const Dims& volume, const Dims& grid) {
    if (volume.nbDims != 5 || grid.nbDims != 5) return refuse("both inputs must have five axes");
    if (grid.d[4] != 3 && grid.d[4] != -1) return refuse("the grid's last axis must have size 3");
    if (volume.d[0] != grid.d[0] && volume.d[0] != -1 && grid.d[0] != -1) {
        return refuse("the volume and the grid differ in batch size");
    }
    return 0;
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
  public:
    explicit Plugin(Settings settings) : settings_(settings), fields_(settings) {
        std::snprintf(summary_, sizeof summary_, "%s %s align_corners=%d",
                      kModes[settings.mode].data(), kPaddings[settings.padding].data(),
                      settings.align_corners);
    }

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(settings_); }

    const char* getPluginName() const noexcept override { return kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }

    int32_t getNbOutputs() const noexcept override { return 1; }
    const char* getTimingCacheID() noexcept override { return summary_; }
    const char* getMetadataString() noexcept override { return summary_; }

    int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                               int32_t count) const noexcept override {
        if (count != 2) return refuse("it takes two inputs, a volume and a grid");
        if (kernel_type(inputs[0]) < 0 || kernel_type(inputs[1]) < 0) {
            return refuse("its inputs must be fp32, fp16 or bf16");
        }
        outputs[0] = inputs[0];
        return 0;
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t,
                            DimsExprs* outputs, int32_t, IExprBuilder&) noexcept override {
        if (count != 2 || inputs[0].nbDims != 5 || inputs[1].nbDims != 5) {
            return refuse("it takes a volume and a grid, each with five axes");
        }
        outputs[0] = inputs[0];
        std::copy_n(inputs[1].d + 1, 3, outputs[0].d + 2);
        return 0;
    }

    // The grid is always fp32. If fp16 were on offer, a builder with the FP16 flag would take it
    // for its speed, and round every coordinate. The volume may be channels-last, as a convolution
    // leaves it, if its channels are a fixed number.
    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                   int32_t, int32_t) noexcept override {
        const PluginTensorDesc &asked = tensors[position].desc, &volume = tensors[0].desc;
        const bool linear = asked.format == TensorFormat::kLINEAR;
        if (position == 1) return linear && asked.type == DataType::kFLOAT;
        if (position == 2) return asked.format == volume.format && asked.type == volume.type;
        const bool last = asked.format == channels_last_format(asked.type) && asked.dims.d[1] > 0;
        return kernel_type(asked.type) >= 0 && (linear || last);
    }

    int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t,
                            const DynamicPluginTensorDesc*, int32_t) noexcept override {
        return check_shapes(inputs[0].desc.dims, inputs[1].desc.dims);
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t,
                            const DynamicPluginTensorDesc*, int32_t) const noexcept override {
        const gs5d_problem largest = problem(inputs[0].desc, inputs[0].max, inputs[1].max);
        return gs5d_workspace_bound(&largest);
    }

    int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t, const PluginTensorDesc*,
                          int32_t) noexcept override {
        if (check_shapes(inputs[0].dims, inputs[1].dims)) return 1;
        const gs5d_problem now = problem(inputs[0], inputs[0].dims, inputs[1].dims);
        return report(gs5d_check(&now));
    }

    int32_t enqueue(const PluginTensorDesc* tensors, const PluginTensorDesc*,
                    const void* const* inputs, void* const* outputs, void* workspace,
                    cudaStream_t stream) noexcept override {
        const gs5d_problem now = problem(tensors[0], tensors[0].dims, tensors[1].dims);
        const gs5d_layout layout = layout_of(now, tensors[0].format);
        // TensorRT does not say how large the workspace is. It is at least this: see the bound.
        const size_t bytes = workspace ? gs5d_workspace_bytes_strided(&now, &layout) : 0;
        return report(gs5d_launch_strided(&now, &layout, inputs[0], inputs[1], outputs[0],
                                          workspace, bytes, stream));
    }

    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return fields_.get(); }

  private:
    static int32_t report(int status) { return status ? refuse(gs5d_status_text(status)) : 0; }

    // kDHWC8 pads the channels with zeros to a multiple of 8. Those are sampled like the rest.
    gs5d_problem problem(const PluginTensorDesc& form, const Dims& volume, const Dims& grid) const {
        return {volume.d[0],
                form.format == TensorFormat::kDHWC8 ? (volume.d[1] + 7) / 8 * 8 : volume.d[1],
                volume.d[2],
                volume.d[3],
                volume.d[4],
                grid.d[1] * grid.d[2] * grid.d[3],
                kernel_type(form.type),
                GS5D_FP32,
                settings_.mode,
                settings_.padding,
                settings_.align_corners,
                GS5D_AUTO};
    }

    Settings settings_;
    Fields fields_;
    char summary_[48];
};

class Creator final : public IPluginCreatorV3One {
  public:
    const char* getPluginName() const noexcept override { return kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    const PluginFieldCollection* getFieldNames() noexcept override { return defaults_.get(); }

    // Both phases get the same fields: the parser's at the build, our own at a load.
    IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                            TensorRTPhase) noexcept override {
        const std::optional<Settings> settings = read_settings(fields);
        return settings ? new (std::nothrow) Plugin(*settings) : nullptr;
    }

  private:
    Fields defaults_{Settings{}};
};

}  // namespace

// The two functions that IPluginRegistry::loadLibrary looks for.
extern "C" GS5D_API IPluginCreatorInterface* const* getCreators(int32_t& count) {
    static Creator creator;
    static IPluginCreatorInterface* const creators[] = {&creator};
    count = 1;
    return creators;
}

extern "C" GS5D_API void setLoggerFinder(ILoggerFinder*) {}
