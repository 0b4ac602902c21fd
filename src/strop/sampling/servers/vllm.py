"""vLLM's flags and routes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from strop.episodes import routes
from strop.sampling.sampler import SamplingParams
from strop.sampling.servers.server import Server

_ADAPTER = "strop"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Vllm(Server):
    OLDEST = (0, 32)
    COMMAND: ClassVar[list[str]] = ["vllm", "serve"]
    CURE = (
        "Start it with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out --logprobs-mode processed_logprobs; for LoRA also "
        "with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora. If it has a key, set `sampler.api_key_env`."
    )

    def _launch(self, path: str) -> tuple[list[str], dict[str, str]]:
        served = self._served
        flags = [path, "--dtype", served.dtype, "--max-model-len", str(served.context_tokens + 1), "--enable-scale-out"]
        flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        flags += ["--tensor-parallel-size", str(served.gpus), "--seed", str(int(self._key[:7], 16))]
        if rank := served.lora_rank:
            flags += [
                "--enable-lora",
                "--max-lora-rank",
                str(min((each for each in _LORA_RANKS if each >= rank), default=rank)),
            ]
        flags += ["--enable-return-routed-experts"] * bool(served.route_shape)
        if self.shares_device:
            flags += ["--enable-sleep-mode", "--gpu-memory-utilization", f"{served.memory_share:.2f}"]
        switches = ("SERVER_DEV_MODE", "ALLOW_RUNTIME_LORA_UPDATING", "NO_USAGE_STATS")
        environment = {f"VLLM_{name}": "1" for name in switches} | {"VLLM_HOST_IP": "127.0.0.1"}
        environment |= {"VLLM_USE_V2_MODEL_RUNNER": "1"} if served.route_shape else {}
        # A model's own limit leaves no room for the one token that scoring a full context has to sample.
        return flags, environment | {"VLLM_API_KEY": self._key, "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}

    async def _own_version(self) -> str:
        return str((await self._ask("/version"))["version"])

    async def _request(self, ids: Sequence[int], sampling: dict[str, Any], **more: Any) -> Any:
        body = {
            "token_ids": list(ids),
            "sampling_params": sampling,
            "cache_salt": f"{self._key[:8]}-{self._version}",
            **more,
        }
        return await self._ask("/inference/v1/generate", body | ({"model": self._adapter} if self._adapter else {}))

    async def _generate(self, id: str, ids: Sequence[int], params: SamplingParams) -> tuple[list[int], list[Any], Any]:
        # No seed: on a CPU, a seeded request whose prompt is computed in chunks ends the server.
        sampling = {
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "logprobs": 0,
            "logit_bias": self._bias or None,
            "ignore_eos": True,
            "stop_token_ids": sorted(params.stop_ids),
            "stop": list(params.stop_strings),
            "detokenize": bool(params.stop_strings),
            "skip_special_tokens": False,
        }
        [choice] = (await self._request(ids, sampling, request_id=id))["choices"]
        sampled, experts = choice["token_ids"] or [], choice.get("routed_experts")
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]] if sampled else []
        return sampled, logprobs, routes.decoded(experts) if experts else None

    async def _score(self, ids: Sequence[int], start: int, top_k: int) -> list[tuple[Any, dict[int, float]]]:
        answer = await self._request(ids, {"max_tokens": 1, "prompt_logprobs": top_k, "detokenize": False})
        rows = [{int(id): each["logprob"] for id, each in row.items()} for row in answer["prompt_logprobs"][start:]]
        return [(row[id], row) for id, row in zip(ids[start:], rows, strict=True)]

    async def _abort(self, requests: Sequence[str]) -> None:
        await self._post("/abort_requests", {"request_ids": [f"generate-tokens-{id}" for id in requests]})

    async def _load(self, folder: Path, version: int) -> None:
        await self._post("/pause?mode=keep&clear_cache=false")
        try:
            if self._served.lora_rank:
                adapter = {"lora_name": _ADAPTER, "lora_path": str(folder), "load_inplace": True}
                await self._post("/v1/load_lora_adapter", adapter)
                self._adapter = _ADAPTER
            else:
                await self._post(
                    "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
                )
        finally:
            await self._post("/resume")
        await self._post("/reset_prefix_cache")

    async def _unload_adapter(self) -> None:
        if self._adapter:
            await self._post("/v1/unload_lora_adapter", {"lora_name": self._adapter})

    async def _sleep(self) -> None:
        await self._post("/sleep?level=1")

    async def _wake(self) -> None:
        await self._post("/wake_up")
