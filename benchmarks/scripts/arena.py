"""Cause: every step is shown in a pygame window, at 30 frames a second.

Fix: no window.
"""

import os

import pygame
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformAction

from benchmarks.scripts import ppo, stopwatch
from benchmarks.workloads import Arena

SIZE = (480, 480)


def make_env():
    return TransformAction(Arena(), lambda action: divmod(action, 3), Discrete(9))


class Window:
    def __init__(self, env):
        os.environ["SDL_VIDEODRIVER"] = "dummy"
        pygame.display.init()
        self.env, self.screen, self.clock = env, pygame.display.set_mode(SIZE), pygame.time.Clock()

    def show(self, count):
        with stopwatch.render:
            pygame.event.pump()
            picture = pygame.surfarray.make_surface(self.env.render().swapaxes(0, 1))
            self.screen.blit(pygame.transform.scale(picture, SIZE), (0, 0))
            pygame.display.flip()
            self.clock.tick(30)


def main():
    options = stopwatch.options(steps=1280, cured_steps=2560)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    stopwatch.reset.wrap(Arena, "reset")
    envs = SyncVectorEnv([make_env] * 8, autoreset_mode=AutoresetMode.SAME_STEP)
    learner = ppo.Learner(ppo.Agent(ppo.Cnn(84, 8, 64), 64, 9), minibatch=64, epochs=2)
    show = None if options.cured else Window(envs.envs[0]).show
    steps = ppo.train(envs, learner, options.steps, horizon=32, after_step=show)
    stopwatch.finish(steps, options.truth)
    envs.close()
    pygame.quit()


if __name__ == "__main__":
    main()
