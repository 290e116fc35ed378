"""What is changed in Horovod's source before it is built, and why."""

from __future__ import annotations

from pathlib import Path

Edit = tuple[str, str, str]  # A file, a text in it, and its replacement.

_GLOO_PAIR = "third_party/gloo/gloo/transport/tcp/pair.cc"
_QUEUE = "horovod/common/tensor_queue"

_ALWAYS: list[Edit] = [
    # The last release predates current torch, whose headers need C++20.
    ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
    ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    # Debug information for those headers doubles the time and the size.
    ("setup.py", "'RelWithDebInfo'", "'Release'"),
    # Machines are often taken away together, so a second worker may die while the rest connect
    # after the first. That would abort every healthy worker. With this `hvd.init()` raises
    # instead, and they meet again with their state whole.
    (
        "horovod/common/operations.cc",
        "std::thread(BackgroundThreadLoop, std::ref(horovod_global));",
        """(horovod_global.initialization_failed = false, std::thread([] {
          try {
            BackgroundThreadLoop(horovod_global);
          } catch (const std::exception& error) {
            LOG(ERROR) << "Horovod could not start: " << error.what();
            horovod_global.process_set_table.Get(0).gloo_context.Finalize();
            global_gloo_context.Finalize();
            horovod_global.initialization_failed = true;
          }
        }));""",
    ),
    # The context that carries the tensors forgets the chosen interface, and listens wherever the
    # host's name points: in the open on a one-machine job, or on Debian's 127.0.1.1 in a cluster.
    (
        "horovod/common/gloo/gloo_context.cc",
        "  auto dev = CreateDevice(device_attr);\n\n  global_ctx = global_context.ctx;",
        """  device_attr.iface = global_context.gloo_iface_;
        auto dev = CreateDevice(device_attr);
        global_ctx = global_context.ctx;""",
    ),
    # Gloo sizes a socket's send buffer by an early message, which turns the kernel's tuning off
    # and can pin it at a few KB. Each 64 KB of a gradient then waits 40 ms for a delayed ACK.
    (_GLOO_PAIR, "if (sendBufferSize_ < size) {", "if (false) {"),
    # A lost connection wakes those who wait for a message that has not begun, but not those in the
    # middle of one. They would sit out the whole timeout.
    (
        _GLOO_PAIR,
        "  // Loop through posted send operations.\n",
        """  if (NonOwningPtr<UnboundBuffer> buf{rx_.ubuf}) buf->signalException(ex);
        for (auto& op : tx_) {
          if (NonOwningPtr<UnboundBuffer> buf{op.ubuf}) buf->signalException(ex);
        }
        """,
    ),
    # When one peer's death ends a collective, another's message may still come for it. Gloo would
    # stop reading that connection for ever, and so never see it close.
    (
        _GLOO_PAIR,
        "    if (!buf) {\n      return -1;\n",
        """    if (!buf) {
          signalException(GLOO_ERROR_MSG("Message for an abandoned collective ", peer_.str()));
          return -1;
        """,
    ),
    # Its event loop spins on a busy lock, for a whole time slice if the holder shares its core.
    (_GLOO_PAIR, "  if (!lock) {\n", "  if (!lock) {\n    sched_yield();\n"),
    # All workers exchange a message in every 1 ms cycle even with nothing to send, which takes a
    # tenth of a core. A longer cycle would delay every collective. With this an idle worker sleeps
    # until it has a tensor, or for 20 ms, after which it looks for a shutdown or a lost peer.
    (f"{_QUEUE}.h", "#include <mutex>\n", "#include <condition_variable>\n#include <mutex>\n"),
    (
        f"{_QUEUE}.h",
        "protected:\n",
        """  void AwaitWork() {
          std::unique_lock<std::mutex> lock(mutex_);
          added_.wait_for(
              lock, std::chrono::milliseconds(20), [this] { return !tensor_table_.empty(); });
        }
        protected:
        std::condition_variable added_;
        """,
    ),
    *(
        (f"{_QUEUE}.cc", push, f"{push} added_.notify_one();")
        for push in (
            "std::move(e));\n  message_queue_.push(std::move(message));",
            "message_queue_.push(std::move(messages[i]));",
        )
    ),
    (
        "horovod/common/operations.cc",
        "  // This delay determines thread frequency",
        """  if (state.process_set_table.Ids().size() == 1) {
          state.process_set_table.Get(0).tensor_queue.AwaitWork();
        }
        // This delay determines thread frequency""",
    ),
]

# A CUDA build of torch and any nvcc on PATH would otherwise force a CUDA build.
_WITHOUT_CUDA: Edit = (
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
    "set(Pytorch_CUDA FALSE)",
)
# CUDA 13's headers need C++17.
_WITH_CUDA: Edit = (
    "horovod/common/ops/cuda/CMakeLists.txt",
    "CMAKE_CUDA_STANDARD 11",
    "CMAKE_CUDA_STANDARD 17",
)


def source_edits(*, cuda: bool) -> list[Edit]:
    return [*_ALWAYS, _WITH_CUDA if cuda else _WITHOUT_CUDA]


def apply_edits(tree: Path, edits: list[Edit]) -> None:
    for name, old, new in edits:
        text = (tree / name).read_text()
        assert text.count(old) == 1, f"{name} must hold {old} once"
        (tree / name).write_text(text.replace(old, new))
