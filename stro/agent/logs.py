"""Write an iteration to SB3's logger."""

from dataclasses import replace

from stable_baselines3.common.logger import Logger

from stro.agent.collection.batch import Batch
from stro.agent.learner import Learner
from stro.agent.update import Update


def log_iteration(logger: Logger, record: Update, learner: Learner, batch: Batch, n_updates: int) -> Update:
    """Returns the record, completed. PPO's keys describe the step just made, as they do there."""
    family, step = learner.bridge.family, learner.state.trial.record
    entropy, variance = float(family.entropy(batch.outputs).mean()), float((batch.values + batch.advantages).var())
    spread = float(batch.advantages.var())
    record = replace(record, entropy=entropy, explained_variance=1 - spread / variance if variance > 0 else 0.0)
    record.log(logger)
    gain = step.predicted / spread**0.5 if spread > 0 else 0.0
    logger.record("train/approx_kl", step.kl)
    logger.record("train/entropy_loss", -entropy)
    logger.record("train/policy_gradient_loss", -gain)
    logger.record("train/loss", -gain - learner.settings.ent_coef * entropy)
    logger.record("train/value_loss", float(batch.advantages.square().mean()))
    if (log_std := learner.state.trial.weights.get("log_std")) is not None:
        logger.record("train/std", float(log_std.exp().mean()))
    logger.record("train/n_updates", n_updates, exclude="tensorboard")
    return record
