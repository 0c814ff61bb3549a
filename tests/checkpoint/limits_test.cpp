#include "checkpoint/json.hpp"
#include "checkpoint/tiny_checkpoint.hpp"
#include "support/device_test.hpp"

namespace moesaic::test {
namespace {

struct FileLimits : ::testing::Test, TinyCheckpoint {};

TEST_F(FileLimits, ALongNameIsRefusedWithoutRepeatingIt) {
  const std::string name(limits::kMaxNameBytes + 1, 'a');
  for (const std::string& entry : {'"' + name + R"(": "shard")", R"("tensor": ")" + name + '"'}) {
    write_file(folder / "model.safetensors.index.json", R"({"weight_map": {)" + entry + "}}");
    EXPECT_REFUSED(bare().load({1}), "name of 1025 bytes", "the limit is 1024", "aaa...");
  }
}

TEST_F(FileLimits, ALongQuantizerNameIsCut) {
  config["quantization_config"] = fmt::format(R"({{"quant_method": "{}"}})", std::string(10'000, 'a'));
  EXPECT_LT(bare().describe().quantizer.size(), 1000);
}

TEST_F(FileLimits, ShardsWithoutAnIndexAreCountedToo) {
  write_file(folder / "shard", "");
  for (int shard = 0; shard <= limits::kMaxShards; ++shard) {
    std::filesystem::create_hard_link(folder / "shard", folder / fmt::format("{}.safetensors", shard));
  }
  EXPECT_REFUSED(bare().load({1}), "10001 shards", "the limit is 10000");
}

TEST_F(FileLimits, TheExpertsSchemeIsFoundAmongThousands) {
  constexpr int kCount = 5000;
  std::map<std::string, std::string> schemes;
  for (int scheme = 0; scheme < kCount; ++scheme) schemes[std::to_string(scheme)] = "{}";
  schemes["0"] = fmt::format(R"({{"weights": {{"num_bits": 4}}, "targets": [{}]}})",
                             fmt::join(std::vector<std::string_view>(kCount, R"("experts")"), ","));
  config["quantization_config"] =
      object_of({{"quant_method", R"("compressed-tensors")"}, {"config_groups", object_of(schemes)}});
  EXPECT_EQ(bare().describe({1}).experts.format, Format::int4);
}

TEST_F(FileLimits, AFileThatMemoryCannotHoldIsNamed) {
  EXPECT_THAT([] { scan_json("{}", "index.json", [](auto, const auto&) { throw std::bad_alloc(); }); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("too little memory to read index.json")));
}

}  // namespace
}  // namespace moesaic::test
