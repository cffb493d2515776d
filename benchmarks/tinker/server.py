"""SkyRL's Tinker server, on loopback, on Python 3.11 and without `uv run`.

python server.py api PORT MODEL FOLDER
"""

import runpy
import sys
import typing
from typing import Any

import typing_extensions

vars(typing)["TypedDict"] = typing_extensions.TypedDict  # pydantic takes no other before Python 3.12


def serve(port: int, **fields: Any) -> None:
    import uvicorn
    from skyrl.tinker import api, config

    engine = [sys.executable, __file__, "engine"]
    api._build_uv_run_cmd_engine = lambda _, settings: [*engine, *config.config_to_argv(settings)]
    api.app.state.engine_config = config.EngineConfig(backend="jax", **fields)
    api.app.post("/api/v1/sessions/{_}/finish")(lambda _: None)  # the SDK calls it, and SkyRL 0.5 has none
    uvicorn.run(api.app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    if sys.argv.pop(1) == "engine":
        runpy.run_module("skyrl.tinker.engine", run_name="__main__")
    else:
        port, model, folder = sys.argv[1:]
        serve(
            int(port),
            base_model=model,
            backend_config={"max_lora_adapters": 2, "max_lora_rank": 8},
            checkpoints_base=f"{folder}/checkpoints",
            database_url=f"sqlite:///{folder}/tinker.db",
        )
