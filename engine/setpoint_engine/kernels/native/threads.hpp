// A pool whose jobs end when their tasks are done, not when every thread has checked in. A worker that
// the OS sets aside for the HTTP thread therefore stalls nobody, as it would at an OpenMP barrier.
#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

class ThreadPool {
 public:
  explicit ThreadPool(int64_t threads) {
    for (int64_t i = 1; i < threads; ++i) workers_.emplace_back([this] { work(); });
  }

  ~ThreadPool() {
    enter(Mode::kClosed);
    for (auto& worker : workers_) worker.join();
  }

  // Workers poll for tasks while one of these lives, and sleep otherwise.
  struct Awake {
    explicit Awake(ThreadPool& pool) : pool(pool) { pool.enter(Mode::kPolling); }
    ~Awake() { pool.enter(Mode::kAsleep); }
    ThreadPool& pool;
  };

  int64_t size() const { return workers_.size() + 1; }

  template <class Body> void run(int64_t tasks, const Body& body) {
    if (tasks == 1) return body(0);
    body_ = &body;
    call_ = [](const void* erased, int64_t task) { (*static_cast<const Body*>(erased))(task); };
    tasks_ = tasks;
    unfinished_ = tasks;
    unclaimed_ = tasks;
    for (int idle = 0; unfinished_ > 0;) poll(idle);
  }

 private:
  enum class Mode { kAsleep, kPolling, kClosed };
  static constexpr int kSpinsBeforeYield = 200;

  // Leaves the core's resources to its other hardware thread.
  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void enter(Mode mode) {
    { std::lock_guard<std::mutex> lock(mutex_); mode_ = mode; }
    if (mode != Mode::kAsleep) wake_.notify_all();
  }

  void poll(int& idle) {
    int64_t left = unclaimed_;
    if (left > 0 && unclaimed_.compare_exchange_weak(left, left - 1)) {
      // The job is read only after a claim, which keeps it alive.
      call_(body_, tasks_ - left);
      --unfinished_;
      idle = 0;
    } else if (idle < kSpinsBeforeYield) {
      ++idle;
      pause();
    } else {
      std::this_thread::yield();
    }
  }

  void work() {
    while (mode_ != Mode::kClosed) {
      for (int idle = 0; mode_ == Mode::kPolling;) poll(idle);
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [this] { return mode_ != Mode::kAsleep; });
    }
  }

  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<Mode> mode_{Mode::kAsleep};
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int64_t tasks_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
};
