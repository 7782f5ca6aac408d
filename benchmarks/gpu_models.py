"""Descriptions of NVIDIA GPUs, for which XLA can compile without the hardware."""

from typing import Any, NamedTuple

from jax.experimental import topologies

from pcmeta.errors import PcmetaError


class GpuModel(NamedTuple):
    """A GPU's published specification. `shared_kib` and `threads` are per multiprocessor."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    ghz: float
    memory_gib: int
    gb_per_second: int
    l2_mib: int
    shared_kib: int = 100
    threads: int = 1536

    def make_compile_only_device(self) -> Any:
        """Return a JAX device that programs can be compiled for, but not run on."""
        try:
            topology = topologies.get_topology_desc(
                platform="cuda", target_config=self._format_target_config(), topology="1x1x1"
            )
        except RuntimeError as error:
            raise PcmetaError(f"no compiler for CUDA ({error}); install '.[gpu-plan]'") from error
        return topology.devices[0]

    def _format_target_config(self) -> str:
        """Return XLA's `GpuTargetConfigProto`. Its versions decide what a CUDA graph may hold."""
        major, minor = self.capability
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }}
            runtime_version {{ major: 13 }}
            gpu_device_info {{
                driver_version: "13.0.0"
                runtime_version: "13.0.0"
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                core_count: {self.multiprocessors}
                clock_rate_ghz: {self.ghz}
                device_memory_size: {self.memory_gib * 2**30}
                memory_bandwidth: {self.gb_per_second * 10**9}
                l2_cache_size: {self.l2_mib * 2**20}
                shared_memory_per_core: {self.shared_kib * 1024}
                shared_memory_per_block_optin: {(self.shared_kib - 1) * 1024}
                shared_memory_per_block: {48 * 1024}
                threads_per_core_limit: {self.threads}
                threads_per_block_limit: 1024
                threads_per_warp: 32
                fpus_per_core: 128
                registers_per_core_limit: {2**16}
                registers_per_block_limit: {2**16}
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: {2**16 - 1}
                block_dim_limit_z: {2**16 - 1}
            }}
        """


GPU_MODELS = {
    "4090": GpuModel("RTX 4090", (8, 9), 128, 2.52, 24, 1008, 72),
    "3090": GpuModel("RTX 3090", (8, 6), 82, 1.70, 24, 936, 6),
    "5090": GpuModel("RTX 5090", (12, 0), 170, 2.41, 32, 1792, 96),
    "h100": GpuModel("H100", (9, 0), 132, 1.98, 80, 3352, 50, shared_kib=228, threads=2048),
}
