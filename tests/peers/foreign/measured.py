"""A Verifiers taskset whose rewards need a runtime, though neither requires one."""

import verifiers.v1 as vf


class Measured(vf.Task[vf.TaskData]):
    @vf.metric
    async def passed(self, runtime) -> float:
        return 1.0

    @vf.reward
    async def by_metric(self, trace: vf.Trace) -> float:
        return trace.metrics.get("passed", 0.0)

    @vf.reward
    async def lenient(self, runtime=None) -> float:
        return float(runtime is not None)


class Measures(vf.Taskset[Measured, vf.TasksetConfig]):
    def load(self):
        return [Measured(vf.TaskData(prompt="Pass."))]


__all__ = ["Measures"]
