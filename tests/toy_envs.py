"""Small environments with known answers. Importing this registers them, so `tests.toy_envs:Id` names one."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,), np.float32)


class Target(gym.Env):
    """One-step problems in a row: the observation shows one of two cues, and each cue has its best action."""

    def __init__(self, observation_space=None, action_space=None, length=8, reward_scale=1.0):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = action_space or spaces.Discrete(3)
        self.length, self.reward_scale = length, reward_scale
        self.cues, self.best = self._two(self.observation_space), self._two(self.action_space)

    @staticmethod
    def _two(space):
        space.seed(1)
        first = space.sample()
        while True:
            second = space.sample()
            if np.abs(spaces.flatten(space, first).astype(float) - spaces.flatten(space, second)).max() > 0.6:
                return first, second

    def error(self, cue, action):
        """0 for the best action, and at most 1."""
        space = self.action_space
        best, taken = (spaces.flatten(space, a).astype(float) for a in (self.best[cue], action))
        flat = spaces.flatten_space(space)
        return float(np.mean(np.abs(best - taken) / (flat.high.astype(float) - flat.low)))

    def _observe(self):
        self.cue = int(self.np_random.integers(2))
        return self.cues[self.cue]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -self.reward_scale * self.error(self.cue, action)
        self.age += 1
        return self._observe(), reward, False, self.age == self.length, {}


class Counter(gym.Env):
    """Observes its age and pays `reward` at each step. It can end, fail or misbehave on request."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = UNIT

    def __init__(self, truncate=None, terminate=None, reward=1, reuse=False, constant=False, fault=None, fault_at=50):
        vars(self).update(locals())
        self.array, self.calls, self.seeds = np.zeros(1), 0, []

    def _observe(self):
        self.array[0] = 1 if self.constant else self.age
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds += [] if seed is None else [seed]
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.age += 1
        self.calls += 1
        observation, reward = self._observe(), self.reward
        match self.fault if self.calls == self.fault_at and not os.environ.get("TOY_HEALTHY") else None:
            case "nan":
                observation = observation * np.nan
            case "inf":
                reward = np.inf
            case "raise":
                raise RuntimeError("the valve is stuck")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(600)
        return observation, reward, self.age == self.terminate, self.age == self.truncate, {"age": self.age}


class Unseeded(Counter):
    """Draws from outside its own generator, so that an episode cannot be played again."""

    def _observe(self):
        return np.random.default_rng().normal(size=1)


class Offset(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def observation(self, observation):
        return observation + np.float32(1000)


def shifted():
    return Target(spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1))


def mixed():
    return Target(action_space=spaces.Tuple([spaces.Discrete(2), UNIT]))


for name, make in {"Counter": Counter, "Unseeded": Unseeded, "Shifted": shifted, "Mixed": mixed}.items():
    gym.register(f"{name}-v0", make)
gym.register("Offset-v0", lambda: Offset())


class Recall(gym.Env):
    """Shows a cue once, and pays for naming it at the last step. Before that, `masked` allows only the action 2."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=4, masked=False):
        self.length, self.masked = length, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), self._info()

    def _info(self):
        last = self.age >= self.length - 1
        return {"action_mask": np.int8([last, last, not last])} if self.masked else {}

    def step(self, action):
        assert not self.masked or self._info()["action_mask"][action]
        self.age += 1
        done = self.age == self.length
        observation = np.float32([0, self.age == self.length - 1])
        return observation, float(done and action == self.cue), done, False, self._info()


gym.register("Recall-v0", Recall)
