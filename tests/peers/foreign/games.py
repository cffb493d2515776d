"""Gymnasium and SkyRL environments with what the bundled ones lack: nested spaces, pictures and faults."""

import os

import gymnasium
import numpy
import skyrl_gym
from gymnasium import spaces
from skyrl_gym.envs.base_text_env import BaseTextEnv


class Nested(gymnasium.Env):
    action_space = spaces.Dict(
        {
            "keys": spaces.MultiBinary(2),
            "aim": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, numpy.inf, (1,))]),
            "dials": spaces.MultiDiscrete([2, 5]),
            "word": spaces.Text(8),
        }
    )
    observation_space = spaces.Dict({"screen": spaces.Box(0, 255, (16, 24, 3), numpy.uint8)})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.screen = numpy.full((16, 24, 3), (options or {}).get("colour", 0), numpy.uint8)
        return {"screen": self.screen}, {}

    def step(self, action):
        if action["word"] == "exit":
            os._exit(1)
        reward = {"null": None, "nan": numpy.nan}.get(action["word"], action["dials"].sum())
        return {"screen": self.screen}, reward, False, False, {}


class Parrot(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.greeting = env_config.greeting.word

    def step(self, action):
        reward = {"null": None, "": 0.0}.get(action, 0.5) if action != "crash" else 1 / 0
        return {"observations": [{"role": "user", "content": self.greeting}], "reward": reward, "done": False}


gymnasium.register("Nested-v0", Nested, disable_env_checker=True)
skyrl_gym.register("parrot", Parrot)
