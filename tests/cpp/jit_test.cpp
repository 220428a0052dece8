// Run-time specialisation, as far as it goes without a GPU: keys, the disk cache, and the embedded source.
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "backend/cuda/jit/jit.hpp"
#include "backend/cuda/jit/kernel_cache.hpp"
#include "backend/cuda/jit/nvrtc.hpp"
#include "common/text.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr uid_t kNobody = 65534;
constexpr KernelKey kCombineKey{Kernel::kCombine, Scope::kHighThroughput, Type::kBFloat16, 8, 14336, 0};

std::string contents(const fs::path& path) { return concat(std::ifstream(path).rdbuf()); }

/// Runs `body` in a process of its own.
pid_t spawn(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  return child;
}

bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

class KernelCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    cache_.folder = root_ + "/not/yet";
  }
  void TearDown() override { fs::remove_all(root_); }

  /// What a process gets whose own build would be `built`.
  std::string fetch(const std::string& built, const std::string& key = "key") const {
    return cache_.fetch(key, [&] { return built; }).binary;
  }

  std::vector<fs::path> files(const char* extension) const {
    std::vector<fs::path> found;
    for (const fs::path& file : fs::directory_iterator(cache_.folder)) {
      if (file.extension() == extension) found.push_back(file);
    }
    return found;
  }
  fs::path entry() const { return files(".kernel").at(0); }

  std::string root_ = testing::TempDir() + "ferry-cache-XXXXXX";
  KernelCache cache_;
};

TEST_F(KernelCacheTest, KeepsEachKeyForItsOwnerAlone) {
  const std::string binary("a\0\n\xff", 4);
  EXPECT_EQ(fetch(binary), binary);
  EXPECT_EQ(fetch("other", "other key"), "other");
  EXPECT_EQ(fetch("again"), binary);
  EXPECT_EQ(fs::status(cache_.folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(KernelCacheTest, EightProcessesOnAColdCacheCompileOnce) {
  const std::string binary(1 << 18, 'k');
  const auto build = [&] {
    std::ofstream(root_ + "/builds", std::ios::app) << '+';
    std::this_thread::sleep_for(100ms);
    return std::string(binary);
  };
  std::vector<pid_t> children(8);
  for (pid_t& child : children) child = spawn([&] { return cache_.fetch("key", build).binary == binary; });
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_EQ(contents(root_ + "/builds"), "+");
}

TEST_F(KernelCacheTest, EightProcessesThatDoNotWaitLeaveOneWholeEntry) {
  cache_.wait_limit = 0ms;
  const auto whole = [](const std::string& binary) { return binary == std::string(1 << 18, binary[0]); };
  std::vector<pid_t> children(8);
  char character = 'a';
  for (pid_t& child : children) {
    child = spawn([&] { return whole(fetch(std::string(1 << 18, character))); });
    ++character;
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_TRUE(whole(fetch("rebuilt")));
  EXPECT_THAT(files(".tmp"), testing::IsEmpty());
}

TEST_F(KernelCacheTest, LoserOfARenameUsesItsOwnBuildWhileTheWinnerIsInvisible) {
  cache_.rename = [](const char*, const char*) {
    errno = EEXIST;
    return -1;
  };
  EXPECT_EQ(fetch("own"), "own");
  EXPECT_THAT(files(".kernel"), testing::IsEmpty());
  EXPECT_THAT(files(".tmp"), testing::IsEmpty());
}

TEST_F(KernelCacheTest, NobodyWaitsForADeadBuilder) {
  ASSERT_TRUE(
      succeeds(spawn([&] { return cache_.fetch("key", []() -> std::string { _exit(0); }).binary == "-"; })));
  const auto start = std::chrono::steady_clock::now();
  EXPECT_EQ(fetch("own"), "own");
  EXPECT_LT(std::chrono::steady_clock::now() - start, cache_.wait_limit / 2);
}

TEST_F(KernelCacheTest, WaitForAStuckBuilderIsBounded) {
  cache_.wait_limit = 50ms;
  std::string waiter;
  cache_.fetch("key", [&] {
    waiter = fetch("own");
    return "stuck";
  });
  EXPECT_EQ(waiter, "own");
}

TEST_F(KernelCacheTest, ReadOnlyCacheServesWhatItHas) {
  fetch("kept");
  fs::permissions(root_, fs::perms(0755));
  fs::permissions(root_ + "/not", fs::perms(0755));
  fs::permissions(entry(), fs::perms(0444));
  fs::permissions(cache_.folder, fs::perms(0555));
  EXPECT_TRUE(succeeds(spawn([&] {
    // Root may write anywhere.
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;
    const KernelCache::Fetched fresh = cache_.fetch("new key", [] { return "own"; });
    return fetch("rebuilt") == "kept" && fresh.binary == "own" &&
           fresh.store_error.ends_with("Permission denied");
  })));
  fs::permissions(cache_.folder, fs::perms::owner_all);
}

TEST_F(KernelCacheTest, WorksWithoutAFolder) {
  std::ofstream(root_ + "/not") << "a file";
  for (const std::string& folder : {cache_.folder, std::string()}) {
    const KernelCache::Fetched fetched = KernelCache{folder}.fetch("key", [] { return "own"; });
    EXPECT_EQ(fetched.binary, "own");
    EXPECT_NE(fetched.store_error, "");
  }
}

TEST_F(KernelCacheTest, RebuildsAnEntryThatIsCutOrChangedAnywhere) {
  fetch("binary");
  const std::string valid = contents(entry());
  for (size_t at = 0; at < valid.size(); ++at) {
    std::string changed = valid;
    changed[at] ^= 1;
    for (const std::string& damaged : {changed, valid.substr(0, at), valid + 'x'}) {
      std::ofstream(entry()) << damaged;
      ASSERT_EQ(fetch("rebuilt"), "rebuilt") << at;
      ASSERT_EQ(fetch("again"), "rebuilt") << at;
    }
  }
}

TEST_F(KernelCacheTest, IgnoresAnotherKeysEntryUnderItsName) {
  fetch("first", "key 1");
  const std::string first = contents(entry());
  fs::remove(entry());
  fetch("second", "key 2");
  std::ofstream(entry()) << first;
  EXPECT_EQ(fetch("rebuilt", "key 2"), "rebuilt");
}

TEST_F(KernelCacheTest, IgnoresAnEntryThatOthersMayWrite) {
  fetch("kept");
  fs::permissions(entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(fetch("rebuilt"), "rebuilt");
}

/// A kernel is the text of its compile options, and any stream but the null one is capturing.
class FakeToolchain final : public Toolchain {
 public:
  explicit FakeToolchain(std::string failing_step) : failing_step_(std::move(failing_step)) {}

  bool capturing(Stream stream) override { return stream != nullptr; }
  std::string identify(const KernelKey& key) override { return step("identify", key); }
  std::string compile(const KernelKey& key) override { return step("compile", key); }
  const void* load(const std::string& binary, Stream /*stream*/) override {
    step("load", {});
    const std::scoped_lock lock(mutex_);
    return loaded_.insert(binary)->c_str();
  }

 private:
  std::string step(const char* name, const KernelKey& key) const {
    if (failing_step_ == name) throw Error(concat("cannot ", name));
    return compile_options_for(key, 90).describe();
  }

  std::string failing_step_;
  std::mutex mutex_;
  std::multiset<std::string> loaded_;
};

class JitTest : public KernelCacheTest {
 protected:
  void SetUp() override {
    KernelCacheTest::SetUp();
    settings_.jit = true;
    settings_.cache_dir = cache_.folder;
  }

  static Jit start(const char* failing_step = "") {
    return Jit(std::make_unique<FakeToolchain>(failing_step));
  }
  const char* kernel(Jit& jit, const KernelKey& key, Stream stream = nullptr) const {
    return static_cast<const char*>(jit.kernel(key, stream, settings_, 0));
  }

  Settings settings_;
};

TEST_F(JitTest, TokensAndCapacityNeverCompile) {
  Jit jit = start();
  std::vector<std::byte> memory(257);
  DispatchCall dispatch;
  CombineCall combine;
  dispatch.plan.route.shape = combine.route.shape = Shape::make(8, 256, 8, false, Layout::kExpert);
  dispatch.fields[0].bytes = combine.row_bytes = 14336;
  for (int32_t tokens = 1; tokens <= 256; ++tokens) {
    dispatch.plan.route.tokens = combine.route.tokens = tokens;
    dispatch.ring.depth = combine.ring.depth = tokens;
    dispatch.plan.signature = combine.signature = tokens;
    dispatch.fields[0].output = combine.output = &memory[tokens];
    for (int64_t capacity = 1; capacity <= 256; ++capacity) {
      dispatch.rows = combine.rows = capacity;
      kernel(jit, key_of(Scope::kHighThroughput, dispatch));
      kernel(jit, key_of(Scope::kHighThroughput, combine));
    }
  }
  EXPECT_EQ(jit.compilations(), 2);
}

TEST_F(JitTest, EachConstantGivesAnotherKernel) {
  Jit jit = start();
  std::set<std::string> kernels;
  for (int bits = 0; bits < 16; ++bits) {
    DispatchCall dispatch;
    CombineCall combine;
    const Scope scope = (bits & 1) != 0 ? Scope::kAcross : Scope::kLowLatency;
    dispatch.plan.route.shape.num_topk = combine.route.shape.num_topk = 2 + (bits & 2);
    dispatch.fields[0].bytes = combine.row_bytes = 16 + (bits & 4);
    dispatch.fields[1].bytes = bits & 8;
    combine.type = (bits & 8) != 0 ? Type::kFloat16 : Type::kBFloat16;
    kernels.insert(kernel(jit, key_of(scope, dispatch)));
    kernels.insert(kernel(jit, key_of(scope, combine)));
  }
  EXPECT_EQ(kernels.size(), 32);
  EXPECT_NE(compile_options_for(kCombineKey, 90).describe(),
            compile_options_for(kCombineKey, 100).describe());
}

TEST_F(JitTest, ThreadsShareAKernelAndTheNextProcessFindsIt) {
  Jit first = start();
  std::vector<std::future<const char*>> threads(8);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return kernel(first, kCombineKey); });
  }
  for (auto& thread : threads) EXPECT_TRUE(thread.get() == kernel(first, kCombineKey));
  EXPECT_EQ(first.compilations(), 1);

  Jit next = start();
  EXPECT_EQ(kernel(next, kCombineKey), compile_options_for(kCombineKey, 90).describe());
  EXPECT_EQ(next.compilations(), 0);
}

TEST_F(JitTest, CaptureTakesOnlyWhatIsLoaded) {
  Jit jit = start();
  EXPECT_EQ(kernel(jit, kCombineKey, this), nullptr);
  EXPECT_EQ(jit.compilations(), 0);
  EXPECT_NE(kernel(jit, kCombineKey), nullptr);
  EXPECT_NE(kernel(jit, kCombineKey, this), nullptr);
}

TEST_F(JitTest, OffTouchesNothing) {
  settings_.jit = false;
  Jit jit = start();
  EXPECT_EQ(kernel(jit, kCombineKey), nullptr);
  EXPECT_TRUE(fs::is_empty(root_));
}

TEST_F(JitTest, FailureFallsBackForGoodWithOneLine) {
  for (const char* step : {"identify", "compile", "load"}) {
    Jit jit = start(step);
    testing::internal::CaptureStderr();
    for (const KernelKey& key : {kCombineKey, KernelKey{}, kCombineKey}) {
      EXPECT_EQ(kernel(jit, key), nullptr);
    }
    EXPECT_EQ(testing::internal::GetCapturedStderr(),
              concat("ferry: rank 0: warning: using a precompiled kernel, because cannot ", step, '\n'));
    EXPECT_LE(jit.compilations(), 2);
  }
}

TEST_F(JitTest, LinkDelayNeverGetsAPrecompiledKernel) {
  Jit jit = start();
  EXPECT_EQ(kernel(jit, {Kernel::kPlan}), nullptr);
  settings_.jit = false;
  settings_.link_delay_ns = 2000;
  EXPECT_THAT([&] { kernel(jit, kCombineKey, this); }, throws<Error>("FERRY_LINK_DELAY", "capture"));
  for (const KernelKey& key : {kCombineKey, KernelKey{Kernel::kPlan}}) {
    EXPECT_THAT(kernel(jit, key), HasSubstr("LINK_DELAY_NS=2000"));
  }
  Jit failing = start("load");
  EXPECT_THAT([&] { kernel(failing, kCombineKey); }, throws<Error>("FERRY_LINK_DELAY", "cannot load"));
}

TEST(JitSettings, CacheFolderFallsBackToXdgAndHome) {
  const auto folder_with = [](std::vector<const char*> variables) {
    variables.push_back(nullptr);
    char** const original = std::exchange(environ, const_cast<char**>(variables.data()));
    std::string folder = read_settings().cache_dir;
    environ = original;
    return folder;
  };
  EXPECT_EQ(folder_with({"FERRY_CACHE_DIR=/own", "XDG_CACHE_HOME=/xdg", "HOME=/home"}), "/own");
  EXPECT_EQ(folder_with({"XDG_CACHE_HOME=/xdg", "HOME=/home"}), "/xdg/ferry");
  EXPECT_EQ(folder_with({"XDG_CACHE_HOME=relative", "HOME=/home"}), "/home/.cache/ferry");
  EXPECT_EQ(folder_with({}), "");
}

TEST(KernelSource, ChecksumFollowsTheText) {
  std::vector<SourceFile> files = kernel_source();
  files.front().text = "";
  EXPECT_NE(checksum_of(files), checksum_of(kernel_source()));
}

TEST(KernelSource, NeedsARecentNvrtc) {
  EXPECT_THAT([] { return Nvrtc(11); }, throws<Error>("no libnvrtc of CUDA 12.8"));
}

class NvrtcTest : public testing::Test {
 protected:
  void SetUp() override {
    if (kSanitized) GTEST_SKIP() << "NVRTC is not built for the sanitizers";
    try {
      nvrtc_ = std::make_unique<Nvrtc>(13);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Compiles without optimising, which would take most of the time.
  std::string compile(const KernelKey& key) const {
    CompileOptions compile_options = compile_options_for(key, 90);
    if (nvrtc_->version() != "12.8") compile_options.options.emplace_back("--Ofast-compile=max");
    return nvrtc_->compile(compile_options, kernel_source());
  }

  std::unique_ptr<Nvrtc> nvrtc_;
};

TEST_F(NvrtcTest, CompilesTheKernelsAcrossNodes) {
  for (const Kernel kernel : {Kernel::kDispatch, Kernel::kCombine}) {
    const std::string binary = compile({kernel, Scope::kAcross, Type::kFloat16, 8, 7168, 224});
    const size_t end = binary.find('\0');
    EXPECT_THAT(binary.substr(0, end), HasSubstr(kernel == Kernel::kCombine ? "combine" : "dispatch"));
    EXPECT_EQ(binary.substr(end + 1, 4), "\177ELF");
  }
}

TEST_F(NvrtcTest, CompilesAQuantizedCombine) {
  for (const Scope scope : {Scope::kQuantized, Scope::kQuantizedPlain}) {
    EXPECT_THAT(compile({Kernel::kCombine, scope, Type::kBFloat16, 8, 14336}), HasSubstr("\177ELF"));
  }
}

TEST_F(NvrtcTest, CompilesTheLowLatencyKernels) {
  for (const Kernel kernel : {Kernel::kDispatch, Kernel::kCombine}) {
    EXPECT_THAT(compile({kernel, Scope::kLowLatency, Type::kBFloat16, 8, 7168}), HasSubstr("\177ELF"));
  }
}

TEST_F(NvrtcTest, KeyReachesTheCode) {
  for (const Kernel kernel : {Kernel::kDispatch, Kernel::kCombine}) {
    EXPECT_TRUE(compile({kernel, Scope::kBuffered, Type::kBFloat16, 8, 7168}) !=
                compile({kernel, Scope::kBuffered, Type::kBFloat16, 8, 256}));
  }
}

TEST_F(NvrtcTest, LinkDelayReachesTheCode) {
  EXPECT_TRUE(compile({.kernel = Kernel::kPlan}) !=
              compile({.kernel = Kernel::kPlan, .link_delay_ns = 2000}));
}

TEST_F(NvrtcTest, ReportsTheFirstError) {
  const SourceFile file{"bad.cu", "__global__ void kernel() { missing(); }"};
  const CompileOptions compile_options{file.name, "kernel", {}};
  EXPECT_THAT([&] { nvrtc_->compile(compile_options, {&file, 1}); }, throws<Error>("bad.cu(1)", "missing"));
}

}  // namespace
}  // namespace ferry::test
