"""SAC's actor as an actor-critic policy, which is what a model file holds."""

from typing import Any

from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor, nn

from stro.agent.policies.networks import MlpPolicy


class SquashedPolicy(MlpPolicy):
    """The tanh of a Gaussian whose spread depends on the state, stretched over the range of the actions."""

    action_dist: Any

    def _build(self, lr_schedule: Schedule) -> None:
        self._squash_output = True  # SB3's constructor allows it only with gSDE
        self.action_dist = SquashedDiagGaussianDistribution(self.action_dist.action_dim)
        super()._build(lr_schedule)
        del self.log_std
        self.log_std_net = nn.Linear(self.mlp_extractor.latent_dim_pi, self.action_dist.action_dim)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> SquashedDiagGaussianDistribution:
        log_std = self.log_std_net(latent_pi).clamp(LOG_STD_MIN, LOG_STD_MAX)
        return self.action_dist.proba_distribution(self.action_net(latent_pi), log_std)
