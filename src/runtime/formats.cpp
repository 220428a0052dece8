#include "runtime/formats.hpp"

#include <array>

#include "common/text.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

const char* name_of(Quantize format) { return kQuantizeWords[static_cast<size_t>(format)]; }

const char* name_of(ScaleLayout layout) {
  return std::array{"row", "column", "packed", "tiled"}.at(static_cast<size_t>(layout));
}

void check_given_scales(const DispatchArgs& args, DispatchCall& call) {
  const ScaleLayout layout = args.scale_layout;
  if (!args.scales) {
    if (layout == ScaleLayout::kRow) return;
    reject("scale_layout is \"", name_of(layout), "\", but there are no scales; pass some, or quantize");
  }
  if (args.scales->count != args.x.count) {
    reject("scales has ", args.scales->count, " rows; give it one for each of the ", args.x.count, " of x");
  }
  call.fields[1] = check_rows("scales", *args.scales);
  if (layout == ScaleLayout::kPacked) {
    reject(
        R"(scale_layout is "packed", which only quantize can make; for scales that are packed already, use "column")");
  }
  if (layout != ScaleLayout::kRow && call.fields[1].bytes % 4 != 0) {
    reject("scales has rows of ", call.fields[1].bytes, " bytes, and scale_layout is \"", name_of(layout),
           "\"; use a multiple of 4 bytes, or \"row\"");
  }
}

Quantizer check_quantizer(const DispatchArgs& args) {
  const Quantize format = args.quantize;
  const ScaleLayout layout = args.scale_layout;
  if (args.scales || args.x.type == Type::kByte) {
    reject("quantize is \"", name_of(format), "\", but x has ", args.scales ? "scales" : "a 1-byte type",
           " already; pass BF16, FP16 or FP32 rows alone, or leave quantize out");
  }
  const bool fine_grained = format >= Quantize::kMxFp8;
  if (layout == ScaleLayout::kPacked && (format == Quantize::kFp8 || format == Quantize::kNvFp4)) {
    reject(R"(scale_layout is "packed", but the scales of ")", name_of(format),
           R"(" are not powers of two; use "column", or quantize to "fp8_pow2" or "mxfp8")");
  }
  if (layout == ScaleLayout::kTiled && !fine_grained) {
    reject(R"(scale_layout is "tiled", but ")", name_of(format),
           R"(" has blocks of 128; use "column", or quantize to "mxfp8" or "nvfp4")");
  }
  return {format, args.x.type, static_cast<int32_t>(args.x.columns),
          fine_grained || layout == ScaleLayout::kPacked, args.global_scale};
}

}  // namespace

void check_fields(const DispatchArgs& args, DispatchCall& call) {
  require_range("quantize", static_cast<int>(args.quantize), 0, static_cast<int>(Quantize::kNvFp4Pow2));
  require_range("scale_layout", static_cast<int>(args.scale_layout), 0,
                static_cast<int>(ScaleLayout::kTiled));
  call.fields[0] = check_rows("x", args.x);
  if (args.global_scale != nullptr) {
    if (args.quantize < Quantize::kNvFp4) {
      reject("global_scale is set, but quantize is \"", name_of(args.quantize),
             "\"; pass it only with \"nvfp4\" or \"nvfp4_pow2\"");
    }
    check_pointer("global_scale", args.global_scale, 1, sizeof(float));
  }
  if (args.quantize == Quantize::kNone) return check_given_scales(args, call);

  const Quantizer& quantizer = call.quantizer = check_quantizer(args);
  const int64_t scale_bytes =
      int64_t{ceil_div(quantizer.columns, quantizer.block())} * quantizer.scale_bytes();
  call.fields[0].bytes = quantizer.data_bytes(quantizer.columns);
  call.fields[1].bytes = args.scale_layout == ScaleLayout::kRow ? scale_bytes : round_up(scale_bytes, 4);
}

}  // namespace ferry
