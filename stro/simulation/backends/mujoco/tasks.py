"""The `step` of each of Gymnasium's MuJoCo v5 tasks, for a whole batch.

Results equal Gymnasium's bit for bit, so the order of each sum and the precision of each term matter. The parameters
are read from a real environment. `sim` holds MjData's fields with a row for each simulation, and `motion`, which is
qpos and qvel side by side.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from stro.simulation.backends.protocol import Info

# Observations, rewards, and which episodes may go on (None for all).
Outcome = tuple[np.ndarray, np.ndarray, np.ndarray | None]


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.add.reduce(np.square(rows), 1)


def _clip(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    return np.minimum(np.maximum(values, low), high)  # np.clip takes twice as long to call


def _flat(field: np.ndarray) -> np.ndarray:
    return field.reshape(len(field), -1)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows))


class Task(ABC):
    fields: tuple[str, ...] = ()  # of MjData, besides the state

    def __init__(self, env: Any, n_envs: int) -> None:
        self.env = env
        # The last step's entries of the infos that the state does not give; costs enter negated.
        self.terms: dict[str, np.ndarray] = {}
        self.costs: dict[str, np.ndarray] = {}

    def restart(self, i: int, data: Any) -> None:  # noqa: B027
        """Simulation `i` goes on from the MjData `data`."""

    @abstractmethod
    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome: ...

    def info(self, sim: Any, i: int) -> Info:
        return {name: term[i] for name, term in self.terms.items()} | {k: -cost[i] for k, cost in self.costs.items()}


class Runner(Task):
    """A robot that is paid for its speed along x, less a cost of its controls."""

    free_axes = 1  # the leading entries of qpos, which observations leave out by default

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        self.dt, self.skipped = env.dt, self.free_axes if env._exclude_current_positions_from_observation else 0
        self.place = np.zeros((n_envs, self.free_axes))

    def locate(self, sim: Any) -> np.ndarray:
        """The point whose speed counts, in a batch or in one MjData."""
        return sim.qpos[..., : self.free_axes].copy()

    def restart(self, i: int, data: Any) -> None:
        self.place[i] = self.locate(data)

    def forward_reward(self, sim: Any) -> np.ndarray:
        before, self.place = self.place, self.locate(sim)
        self.velocity = (self.place - before) / self.dt
        self.terms["reward_forward"] = reward = self.env._forward_reward_weight * self.velocity[:, 0]
        return reward

    def control_cost(self, controls: np.ndarray) -> np.ndarray:
        self.costs["reward_ctrl"] = cost = self.env._ctrl_cost_weight * _squares(controls)
        return cost

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        return sim.motion[:, self.skipped :].copy(), self.forward_reward(sim) - self.control_cost(actions), None

    def info(self, sim: Any, i: int) -> Info:
        place = sim.qpos[i]
        info = {"x_position": place[0], "x_velocity": self.velocity[i, 0]}
        if self.free_axes == 2:
            distance = np.sqrt(place[:2].dot(place[:2]))
            info |= {"y_position": place[1], "distance_from_origin": distance, "y_velocity": self.velocity[i, 1]}
        return info | super().info(sim, i)


class Swimmer(Runner):
    free_axes = 2


class Upright(Runner):
    """A runner that is also paid while the `watched` columns of its motion lie strictly between `low` and `high`."""

    watched: slice
    low: np.ndarray
    high: np.ndarray

    def gains(self, sim: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The rewards before costs, and which episodes may go on."""
        watched = sim.motion[:, self.watched]
        healthy = np.logical_and.reduce((self.low < watched) & (watched < self.high), 1)
        self.terms["reward_survive"] = survival = healthy * self.env._healthy_reward
        return self.forward_reward(sim) + survival, healthy if self.env._terminate_when_unhealthy else None


class Walker2d(Upright):
    watched = slice(1, 3)

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        self.low, self.high = np.array([env._healthy_z_range, env._healthy_angle_range], float).T.copy()
        self.ceiling = np.repeat([np.inf, 10], [env.model.nq - self.skipped, env.model.nv])
        self.floor = -self.ceiling

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        gains, alive = self.gains(sim)
        return _clip(sim.motion[:, self.skipped :], self.floor, self.ceiling), gains - self.control_cost(actions), alive

    def info(self, sim: Any, i: int) -> Info:
        return super().info(sim, i) | {"z_distance_from_origin": sim.qpos[i, 1] - self.env.init_qpos[1]}


class Hopper(Walker2d):
    watched = slice(1, None)

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        (low, high), others = env._healthy_state_range, env.model.nq + env.model.nv - 3
        self.low = np.array([self.low[0], max(self.low[1], low), *[low] * others])
        self.high = np.array([self.high[0], min(self.high[1], high), *[high] * others])


class Ant(Upright):
    fields, free_axes, watched = ("xpos", "cfrc_ext"), 2, slice(None)

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        self.body = env.model.body(env._main_body).id
        self.high = np.full(env.model.nq + env.model.nv, np.inf)
        self.low = -self.high
        # Ant's range of heights includes its ends.
        self.low[2], self.high[2] = np.nextafter(np.array(env._healthy_z_range, float), [-np.inf, np.inf])

    def locate(self, sim: Any) -> np.ndarray:
        return sim.xpos[..., self.body, :2].copy()

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        env, (gains, alive) = self.env, self.gains(sim)
        forces = _clip(_flat(sim.cfrc_ext), *env._contact_force_range)
        self.costs["reward_contact"] = contact = env._contact_cost_weight * _squares(forces)
        parts = [sim.motion[:, self.skipped :], *([forces[:, 6:]] if env._include_cfrc_ext_in_observation else [])]
        return np.concatenate(parts, 1), gains - (self.control_cost(actions) + contact), alive


class HumanoidBody(Task):
    """What the two humanoid tasks observe and report."""

    fields: tuple[str, ...] = ("cinert", "cvel", "qfrc_actuator", "cfrc_ext", "ten_length", "ten_velocity", "xipos")

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        # Each field's first column: the world's row and the root's forces are left out.
        starts = {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}
        self.observed = [("motion", 2 if env._exclude_current_positions_from_observation else 0)] + [
            (name, start) for name, start in starts.items() if getattr(env, f"_include_{name}_in_observation") is True
        ]

    def observe(self, sim: Any) -> np.ndarray:
        return np.concatenate([_flat(getattr(sim, name))[:, start:] for name, start in self.observed], 1)

    def info(self, sim: Any, i: int) -> Info:
        tendons = {"tendon_length": sim.ten_length[i].copy(), "tendon_velocity": sim.ten_velocity[i].copy()}
        return super().info(sim, i) | tendons


class Humanoid(HumanoidBody, Upright):
    free_axes, watched = 2, slice(2, 3)

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        self.low, self.high = np.array(env._healthy_z_range, float)
        self.masses, self.mass = env.model.body_mass, env.model.body_mass.sum()

    def locate(self, sim: Any) -> np.ndarray:
        return np.einsum("b,...bj->...j", self.masses, sim.xipos)[..., :2] / self.mass

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        env, (gains, alive) = self.env, self.gains(sim)
        contact = _clip(env._contact_cost_weight * _squares(_flat(sim.cfrc_ext)), *env._contact_cost_range)
        self.costs["reward_contact"] = contact
        return self.observe(sim), gains - (self.control_cost(sim.ctrl) + contact), alive


class HumanoidStandup(HumanoidBody):
    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        env = self.env
        height, control = sim.qpos[:, 2] / env.model.opt.timestep, env._ctrl_cost_weight * _squares(sim.ctrl)
        impact = _clip(env._impact_cost_weight * _squares(_flat(sim.cfrc_ext)), *env._impact_cost_range)
        self.terms, self.costs = {"reward_linup": height}, {"reward_quadctrl": control, "reward_impact": impact}
        return self.observe(sim), height - control - impact + 1, None

    def info(self, sim: Any, i: int) -> Info:
        x, y, z = sim.qpos[i, :3]
        place = {"x_position": x, "y_position": y, "z_distance_from_origin": z - self.env.init_qpos[2]}
        return place | super().info(sim, i)


class InvertedPendulum(Task):
    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        observations = sim.motion.copy()
        alive = np.logical_and.reduce(np.isfinite(observations), 1) & (np.abs(observations[:, 1]) <= 0.2)
        self.terms["reward_survive"] = rewards = alive.astype(int)
        return observations, rewards, alive


class InvertedDoublePendulum(Task):
    fields = ("site_xpos", "qfrc_constraint")

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        angles, tip = sim.qpos[:, 1:], sim.site_xpos[:, 0]
        bounded = _clip(np.concatenate((sim.qvel, sim.qfrc_constraint[:, :1]), 1), -10, 10)
        # A number's ** is C's pow, which now and then rounds otherwise than an array's.
        distance = np.array([0.01 * x**2 + (z - 2) ** 2 for x, _, z in tip.tolist()])
        speed = np.array([1e-3 * first**2 + 5e-3 * second**2 for first, second in sim.qvel[:, 1:3].tolist()])
        alive = ~(tip[:, 2] <= 1)
        self.terms["reward_survive"] = survival = self.env._healthy_reward * alive
        self.costs = {"distance_penalty": distance, "velocity_penalty": speed}
        observations = np.concatenate((sim.qpos[:, :1], np.sin(angles), np.cos(angles), bounded), 1)
        return observations, survival - distance - speed, alive


class Arm(Task):
    """An arm that pays for the gap between a body and its goal, and for its controls."""

    fields = ("xpos",)
    bodies: tuple[str, ...]

    def __init__(self, env: Any, n_envs: int) -> None:
        super().__init__(env, n_envs)
        self.ids = [env.model.body(name).id for name in self.bodies]

    def reward(self, gaps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self.costs["reward_dist"] = distance = _lengths(gaps) * self.env._reward_dist_weight
        self.costs["reward_ctrl"] = control = _squares(actions) * self.env._reward_control_weight
        return -distance - control


class Reacher(Arm):
    bodies = ("fingertip", "target")

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        angles, gaps = sim.qpos[:, :2], sim.xpos[:, self.ids[0]] - sim.xpos[:, self.ids[1]]
        parts = (np.cos(angles), np.sin(angles), sim.qpos[:, 2:], sim.qvel[:, :2], gaps[:, :2])
        return np.concatenate(parts, 1), self.reward(gaps, actions), None


class Pusher(Arm):
    bodies = ("tips_arm", "object", "goal")

    def outcome(self, sim: Any, actions: np.ndarray) -> Outcome:
        tip, puck, goal = (sim.xpos[:, body] for body in self.ids)
        self.costs["reward_near"] = near = _lengths(puck - tip) * self.env._reward_near_weight
        observations = np.concatenate((sim.qpos[:, :7], sim.qvel[:, :7], tip, puck, goal), 1)
        return observations, self.reward(puck - goal, actions) - near, None


# By entry point.
TASKS: dict[str, type[Task]] = {
    "gymnasium.envs.mujoco.ant_v5:AntEnv": Ant,
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": Runner,
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": Hopper,
    "gymnasium.envs.mujoco.humanoid_v5:HumanoidEnv": Humanoid,
    "gymnasium.envs.mujoco.humanoidstandup_v5:HumanoidStandupEnv": HumanoidStandup,
    "gymnasium.envs.mujoco.inverted_double_pendulum_v5:InvertedDoublePendulumEnv": InvertedDoublePendulum,
    "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv": InvertedPendulum,
    "gymnasium.envs.mujoco.pusher_v5:PusherEnv": Pusher,
    "gymnasium.envs.mujoco.reacher_v5:ReacherEnv": Reacher,
    "gymnasium.envs.mujoco.swimmer_v5:SwimmerEnv": Swimmer,
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": Walker2d,
}

# The constructors' arguments that the tasks above follow, or that bear only on the model, the reset or the picture.
KNOWN_ARGUMENTS = frozenset(
    {"xml_file", "frame_skip", "reset_noise_scale", "main_body", "terminate_when_unhealthy", "healthy_reward"}
    | {"exclude_current_positions_from_observation", "contact_force_range", "contact_cost_range", "impact_cost_range"}
    | {f"healthy_{name}_range" for name in ("state", "z", "angle")}
    | {f"{name}_weight" for name in ("forward_reward", "ctrl_cost", "contact_cost", "impact_cost", "uph_cost")}
    | {f"reward_{name}_weight" for name in ("near", "dist", "control")}
    | {f"include_{name}_in_observation" for name in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")}
    | {"render_mode", "width", "height", "camera_id", "camera_name", "default_camera_config", "max_geom"}
    | {"visual_options"}
)
