"""The wrappers between a baseline and its environments."""

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from stro.settings.baselines import BaselineSettings
from stro.simulation.adapted import adapt
from stro.simulation.checks import CheckedVecEnv
from stro.simulation.masked import MaskedVecEnv
from stro.simulation.masks import mask_reader
from stro.simulation.spaces import SpaceAdapter, is_image


def standardised_keys(settings: BaselineSettings, adapter: SpaceAdapter) -> list[str]:
    """The parts of an observation that VecNormalize is to standardise. The key of a single array is empty."""
    boxes = {
        key: leaf.raw
        for key, leaf in adapter.observation_leaves.items()
        if isinstance(leaf.raw, spaces.Box) and not is_image(leaf.raw)
    }
    if settings.normalize == "floats":
        return [key for key, box in boxes.items() if box.dtype.kind == "f"]
    return list(boxes) if settings.normalize else []


def wrapped(raw_env: VecEnv, settings: BaselineSettings) -> VecEnv:
    adapter, env = SpaceAdapter(raw_env.observation_space, raw_env.action_space), adapt(raw_env)
    reader = mask_reader(env, adapter, settings.masks)
    env = MaskedVecEnv(env, reader) if reader else CheckedVecEnv(env)
    if not settings.normalize:
        return env
    # SB3 would move the images' channels after VecNormalize, from which SAC's replay takes them unmoved.
    env, keys = BaseAlgorithm._wrap_env(env), standardised_keys(settings, adapter)
    return VecNormalize(env, norm_obs=bool(keys), norm_obs_keys=keys if any(keys) else None, gamma=settings.gamma)
