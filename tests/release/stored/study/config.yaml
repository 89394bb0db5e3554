format: 1
hidden: [4]
rollout_steps: 64
env: release_envs:Slow
envs: 2
plan: inline
seed: 0
time: 2.0
