"""SB3's actor-critic policy with STRO's defaults, and with normalisation inside it."""

from inspect import signature
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn
from torch.nn.functional import pad

from stro.agent.policies.distributions import MixedDistribution
from stro.agent.policies.layers import Normalizer, QuickTanh, Rescale, SmallCnn, SmallCombined
from stro.errors import InputError
from stro.settings.schemas import MLP_WIDTHS, Settings, StroSettings
from stro.simulation.spaces import MixedBox, choice_sizes

# Extractors that are known not to read meaning, such as an index or a mask, into an observation's exact values.
PLAIN_EXTRACTORS = (FlattenExtractor, CombinedExtractor, SmallCombined)
# Initial noise, in units of half the action range.
LOG_STD = -0.7
LOG_STD_SDE = -2.0
# Wider bounds are taken to mean "unbounded", and say nothing of the actions' scale.
MAX_HALF_RANGE = 1e12
# With more inputs than this, the actor's first layer starts smaller.
FULL_GAIN_INPUTS = 32
LSTM_SIZE = 64


def action_frame(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half range of each continuous action."""
    space = space.continuous if isinstance(space, MixedBox) else space
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    half = high / 2 - low / 2
    informative = (half > 0) & (half <= MAX_HALF_RANGE)
    return np.where(informative, low + half, np.clip(0, low, high)), np.where(informative, half, 1.0)


def add_normalizer(policy: ActorCriticPolicy, enabled: bool, flattened: bool = False) -> None:
    """Give a policy observation statistics. They are buffers, so they travel with its weights.

    Where the features are only the `flattened` observation, programs feed it straight to the hidden layers, so
    that is where it is standardised.
    """
    policy.normalizer = normalizer = Normalizer(policy.observation_space, enabled)
    if normalizer.keys and flattened:
        for layers in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
            layers.register_forward_pre_hook(normalizer.before_layers)
    elif normalizer.keys:
        for extractor in {policy.pi_features_extractor, policy.vf_features_extractor}:
            extractor.register_forward_pre_hook(normalizer.before_extractor)


def structure(policy: Any) -> list[Any]:
    """All that decides what a policy computes, but for its weights: layers, hooks, and methods set on an instance."""
    parts = [*policy.named_modules(), ("", getattr(policy, "action_dist", policy))]
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_buffers")
    return [
        (
            name,
            type(part),
            [len(vars(part).get(kind, ())) for kind in hooks],
            [key for key, value in vars(part).get("_parameters", {}).items() if value is not None],
            [key for key, value in vars(part).items() if callable(value)],
        )
        for name, part in parts
    ]


class TakesMixedActions(ActorCriticPolicy):
    def _build(self, lr_schedule: Schedule) -> None:
        if isinstance(self.action_space, MixedBox):
            if self.use_sde:
                raise InputError("use_sde needs actions that are all continuous.")
            self.action_dist = MixedDistribution(self.action_space)
        super()._build(lr_schedule)


class MlpPolicy(TakesMixedActions):
    """Takes the arguments of SB3's policy. Continuous actions start in the middle of their range.

    Unless `activation_fn` is given, the actor uses tanh and the critic ReLU.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        normalize: bool | None = None,
        relu_critic: bool | None = None,
        **kwargs: Any,
    ) -> None:
        extractor = kwargs.setdefault("features_extractor_class", self.default_extractor)
        if isinstance(observation_space, spaces.Dict) and extractor in (FlattenExtractor, SmallCnn):
            raise InputError(f"Dict and Tuple observations need a MultiInput policy, not {type(self).__name__}.")
        if extractor is SmallCombined and not kwargs.get("normalize_images", True):
            kwargs["features_extractor_class"] = CombinedExtractor  # which takes 3-axis floats for images
            normalize = normalize or False
        if extractor is SmallCnn and kwargs.get("net_arch") is None:
            kwargs["net_arch"] = []
        own_activation = "activation_fn" not in kwargs
        if kwargs.get("activation_fn", nn.Tanh) is nn.Tanh:
            kwargs["activation_fn"] = QuickTanh
        own_noise = "log_std_init" not in kwargs
        kwargs.setdefault("log_std_init", LOG_STD_SDE if kwargs.get("use_sde") else LOG_STD)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.normalize = extractor in PLAIN_EXTRACTORS if normalize is None else normalize
        add_normalizer(self, self.normalize, flattened=extractor is FlattenExtractor and not has_memory(self))
        self.relu_critic = own_activation if relu_critic is None else relu_critic
        if self.relu_critic:
            for i in range(1, len(self.mlp_extractor.value_net), 2):
                self.mlp_extractor.value_net[i] = nn.ReLU()
        self._start_blank()
        if isinstance(action_space, spaces.Box) and not self.squash_output:
            centre, half = (torch.tensor(part, dtype=torch.float32) for part in action_frame(action_space))
            logits = (0, sum(choice_sizes(action_space)))
            self.action_scale = Rescale(pad(centre, logits), pad(half, logits, value=1.0))
            self.action_net.register_forward_hook(self.action_scale.after_layer)
            if own_noise:
                self.log_std.data += half.log() if self.log_std.shape[-1] == len(half) else half.log().mean()
        self.built_as = structure(self)

    def _start_blank(self) -> None:
        """Begin with actions and values that hardly depend on the observation."""
        shared = self.share_features_extractor and any(True for _ in self.features_extractor.parameters())
        # A shared value must not be exactly 0: before the first reward, its errors are all that moves the policy.
        gains: dict[Any, float] = {self.action_net: 1 if self.ortho_init else 0.1, self.value_net: 0.01 * shared}
        if not (shared or has_memory(self)):
            # Small first layers start out nearly linear, and leave room for what the data puts there.
            gains |= dict.fromkeys(list(self.mlp_extractor.value_net)[:1], 0.1)
            gains |= dict.fromkeys(
                list(self.mlp_extractor.policy_net)[:1], min(1, FULL_GAIN_INPUTS / self.features_dim) ** 0.5
            )
        for layer, gain in gains.items():
            layer.weight.data *= gain
        self.value_net.bias.data.zero_()

    def parameters_to_vector(self) -> np.ndarray:
        """SB3's fails on convolutions that are stored channels last."""
        return torch.cat([p.detach().flatten() for p in self.parameters()]).cpu().numpy()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        extra = {name: getattr(self, name) for name in ("normalize", "relu_critic", "share_features_extractor")}
        return super()._get_constructor_parameters() | extra


class CnnPolicy(MlpPolicy):
    default_extractor = SmallCnn


class MultiInputPolicy(MlpPolicy):
    default_extractor = SmallCombined


class MlpLstmPolicy(MlpPolicy, RecurrentActorCriticPolicy):
    """Takes the arguments of sb3-contrib's policy. Its LSTMs are smaller by default, and begin slow to forget."""

    def __init__(self, *arguments: Any, lstm_hidden_size: int = LSTM_SIZE, **kwargs: Any) -> None:
        super().__init__(*arguments, lstm_hidden_size=lstm_hidden_size, **kwargs)
        for lstm in (self.lstm_actor, self.lstm_critic):
            if lstm and lstm.bias:
                for from_inputs, _, bias, _ in lstm.all_weights:
                    nn.init.normal_(from_inputs, std=from_inputs.shape[1] ** -0.5)
                    bias.data[lstm_hidden_size : 2 * lstm_hidden_size] = 1

    def _get_constructor_parameters(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")}
        sizes = {"lstm_hidden_size": self.lstm_actor.hidden_size, "n_lstm_layers": self.lstm_actor.num_layers}
        return super()._get_constructor_parameters() | kept | sizes


class CnnLstmPolicy(MlpLstmPolicy):
    default_extractor = SmallCnn


class MultiInputLstmPolicy(MlpLstmPolicy):
    default_extractor = SmallCombined


POLICIES: dict[str, Any] = {
    policy.__name__: policy
    for policy in (MlpPolicy, CnnPolicy, MultiInputPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy)
}
# The stock classes of SB3 and sb3-contrib are what their programs mean by these names.
SB3_POLICIES: dict[Any, str] = {
    kind: name for algorithm in (PPO, MaskablePPO, RecurrentPPO) for name, kind in algorithm.policy_aliases.items()
}


def has_memory(policy: Any) -> bool:
    """Of a policy or its class."""
    return issubclass(policy if isinstance(policy, type) else type(policy), RecurrentActorCriticPolicy)


def is_custom(kind: Any, arguments: dict[str, Any]) -> bool:
    """Whether the policy runs code of the user's, which may read its observations in a way that a plain Q cannot."""
    extractor = arguments.get("features_extractor_class", FlattenExtractor)
    return kind not in POLICIES.values() or extractor not in PLAIN_EXTRACTORS


def policy_class(policy: Any, memory: str | None) -> Any:
    """The class that a name or a stock class stands for. `memory` is the setting, if the user gave it."""
    if isinstance(name := SB3_POLICIES.get(policy, policy), str):
        if name not in POLICIES:
            raise InputError(f"There is no policy {name!r}. The names are {', '.join(POLICIES)}.")
        policy = POLICIES[name.replace("Policy", "LstmPolicy") if memory == "lstm" and "Lstm" not in name else name]
    if memory and has_memory(policy) != (memory == "lstm"):
        raise InputError(f"memory is {memory}, which does not fit the policy {policy.__name__}.")
    return policy


def policy_name(space: spaces.Space, images: bool) -> str:
    return "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if images else "MlpPolicy"


def policy_arguments(settings: Settings, name: str) -> dict[str, Any]:
    """The `policy_kwargs` that the settings stand for, where they differ from the policy's defaults."""
    arguments: dict[str, Any] = {}
    if settings.net_arch is not None or settings.critic_arch is not None:
        actor = settings.net_arch if settings.net_arch is not None else () if name.startswith("Cnn") else MLP_WIDTHS
        critic = settings.critic_arch if settings.critic_arch is not None else actor
        arguments["net_arch"] = {"pi": list(actor), "vf": list(critic)}
    if settings.activation == "relu":
        arguments["activation_fn"] = nn.ReLU
    if settings.cnn == "nature" and not name.startswith("Mlp"):
        arguments["features_extractor_class"] = NatureCNN if name.startswith("Cnn") else CombinedExtractor
    if not settings.ortho_init:
        arguments["ortho_init"] = False
    if settings.log_std_init is not None:
        arguments["log_std_init"] = settings.log_std_init
    return arguments


def build_policy(
    kind: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Schedule,
    settings: StroSettings,
    given: dict[str, Any],
) -> Any:
    """A class of the user's gets only the arguments that PPO would give it, and a normaliser only on request."""
    own = issubclass(kind, MlpPolicy)
    defaults = policy_arguments(settings, kind.__name__) | {"normalize": settings.normalize} if own else {}
    if not issubclass(kind, MaskableActorCriticPolicy):
        defaults["use_sde"] = settings.use_sde
    policy = kind(observation_space, action_space, lr_schedule, **defaults | given)
    if settings.normalize and not own:
        add_normalizer(policy, enabled=True)
    return policy


def rebuilding_arguments(policy: Any) -> dict[str, Any]:
    """The `policy_kwargs` of a policy that the program made itself, as far as its class takes them."""
    known = policy._get_constructor_parameters() | {"share_features_extractor": policy.share_features_extractor}
    parameters = signature(type(policy)).parameters
    takes_any = any(part.kind is part.VAR_KEYWORD for part in parameters.values())
    supplied = ("observation_space", "action_space", "lr_schedule")
    return {key: value for key, value in known.items() if key not in supplied and (takes_any or key in parameters)}
