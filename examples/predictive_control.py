"""Model-predictive control: a GP learns a pendulum's dynamics, and plans through them in a scan."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgp
from jaxgp import kernels

STEP, HORIZON, MOST_TORQUE = 0.1, 12, 8.0


def true_acceleration(angle, speed, torque):
    """The angle is measured from upright, so the pendulum falls away from 0."""
    return 6 * jnp.sin(angle) - 0.3 * speed + torque


def advance(state, acceleration):
    speed = state[1] + STEP * acceleration
    return jnp.array([state[0] + STEP * speed, speed])


rng = np.random.default_rng(0)
trials = rng.uniform(-1, 1, (80, 3)) * [2, 4, MOST_TORQUE]
measured = true_acceleration(*trials.T) + 0.05 * rng.normal(size=80)
model = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF()), trials, measured).posterior


def cost(plan, state, model):
    """How far from upright a plan is predicted to stay, and how unsure the model is of it."""

    def imagine(state, torque):
        mean, variance = model.predict(jnp.append(state, torque)[None])
        state = advance(state, mean[0])
        return state, state[0] ** 2 + 0.1 * state[1] ** 2 + 1e-3 * torque**2 + variance[0]

    return jax.lax.scan(imagine, state, plan)[1].sum()


@jax.jit
def control(model, state):
    optimizer = optax.adam(0.3)

    def act(carry, _):
        state, plan = carry

        def improve(search, _):
            plan, memory = search
            updates, memory = optimizer.update(jax.grad(cost)(plan, state, model), memory)
            return (jnp.clip(plan + updates, -MOST_TORQUE, MOST_TORQUE), memory), None

        (plan, _), _ = jax.lax.scan(improve, (plan, optimizer.init(plan)), length=30)
        state = advance(state, true_acceleration(*state, plan[0]))
        return (state, jnp.roll(plan, -1)), state[0]

    return jax.lax.scan(act, (state, jnp.zeros(HORIZON)), length=40)[1]


angles = control(model, jnp.array([1.0, 0.0]))
print(f"From 1 radian, the pendulum is {abs(angles[-1]):.4f} from upright after four seconds")
