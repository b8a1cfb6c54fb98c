"""CUDA graph capture, shared by the PyTorch peers."""

from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def capture_graph[T](function: Callable[[], T]) -> Callable[[], T]:
    """Returns a blocking call that replays `function` as one CUDA graph, or `function` on a CPU."""
    if DEVICE == "cpu":
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compilation and lazy initialization cannot be captured
        function()
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()

    def replay_graph(_owner: object = function) -> T:  # `_owner` keeps the graph's inputs allocated
        graph.replay()
        torch.cuda.synchronize()
        return result

    return replay_graph
