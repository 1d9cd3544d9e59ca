# The run
env: Ant-v5                     # a Gymnasium id, or module:Id
env_kwargs: {}                  # arguments of the environment's constructor
wrappers: []                    # Gymnasium wrappers as module:Class, the innermost first
frame_stack: 1                  # observations that the policy sees at once
algo: stro                      # stro, ppo, trpo or sac
steps: 1000000                  # environment steps in all
seed: 51                        # of the environments and the agent
preset: tuned                   # where the settings that are not given come from
cores: 1                        # null uses more than one where it pays
device: auto                    # auto, cpu, cuda or cuda:N
eval_every: null                # steps between evaluations, which keep best_model.zip
eval_episodes: 10               # episodes in each evaluation
eval_max_steps: null            # cap on an evaluation episode; null follows the env
checkpoint_seconds: null        # between checkpoints; null is 5, or more if they would cost over 1% of the time
stop_at: null                   # end the run at this mean return
callbacks: []                   # SB3 callbacks as module:Class

# Rollouts and returns
n_envs: 8                       # copies of the environment
n_steps: 128                    # steps of each copy in one rollout
gamma: 0.985                    # discount
gae_lambda: 0.7                 # GAE's trade of bias against variance
sde_sample_freq: -1             # steps between draws of gSDE's noise
masks: false                    # play only allowed actions; auto does if the env has masks

# The networks
net_arch: null                  # hidden layers; null is [64, 64], or none after a CNN
critic_arch: [128, 128]         # the critic's hidden layers; null follows net_arch
activation: tanh                # of the hidden layers; STRO's critic always uses relu
cnn: small                      # the network for images
ortho_init: true                # orthogonal initial weights
log_std_init: -1.5              # initial log std of continuous actions; null is a quarter of their range
memory: "none"                  # lstm lets the policy remember its episode
use_sde: false                  # state-dependent exploration (gSDE)

# The surrogate
surrogate: sampled              # sampled uses the last rollout, and learned a Q of all samples; auto is learned while that suits
replay_size: 1000000            # most samples that the learned Q is fitted to; they never take more than 1 GiB
replays: 16                     # samples that Q is fitted to, for each new one
look_ahead: 3                   # real rewards in each of Q's targets

# Exploration and inputs
ent_coef: 0.0                   # entropy bonus, against advantages of unit variance
exploration: 0.0                # pull that keeps every discrete action in play; it anneals
entropy_floor: 0.0              # share of the most entropy that discrete actions keep; falls to 0
bounds_pull: 0.12               # pull on a mean that lies outside the action range
normalize: null                 # standardise observations; null does unless a network is custom

# The radius
mu: 0.3                         # initial μ in radius = μ·‖∇L‖; its bounds follow it unless you set them
mu_min: 0.2                     # least μ
mu_max: 0.35                    # greatest μ
anneal: 0.7                     # share of the radius gone by the last step
fixed_radius: null              # a constant KL radius, in place of μ·‖∇L‖
value_radius: 0.1               # how far a value that shares the policy's weights moves in a step
min_shared_norm: 0.2            # the least that ‖∇L‖ counts as, with a shared value

# The ratio test
first_rollout: null             # samples in the first rollouts, which then grow; giving n_steps turns that off
estimator: paired               # how a trial's actual gain is measured
ratio_test: true                # false accepts every finite trial
use_sigma: true                 # allow for sampling noise in the ratio
accept_ratio: -0.1              # β0: the least ratio that is accepted
expand_ratio: 0.0               # β1: the least ratio at which μ grows
mu_expand: 1.2                  # γ1: μ's factor from β1 up
mu_ease: 0.8                    # γ2: μ's factor between β0 and β1
mu_shrink: 0.6                  # γ3: μ's factor on a rejection
max_rejections: 4               # rejections in a row that end a streak
forced_acceptance: true         # accept a streak's best trial; false only drops old rollouts

# The policy's step
preconditioner: kfac            # K-FAC, CG on exact Fisher products, or both; auto is both for a small MLP, else K-FAC
damping: 1.0                    # added to the policy's Fisher matrix
cg_iterations: 10               # most CG iterations for one direction
curvature_memory: 0.5           # weight of the past in K-FAC
curvature_interval: 4           # updates between refreshes of K-FAC
curvature_samples: 512          # samples in each refresh of K-FAC
probe_samples: 1024             # samples that measure the curvature along a direction
inner_steps: 1                  # most steps in one subproblem
minibatch_size: null            # samples in an inner step's gradient; null takes all
std_rate: 0.7                   # the log-std's multiplier over the mean's
std_share: 0.1                  # the log-std's share of the radius

# The critic
critic_steps: 5                 # in each iteration; null is 8, or 3 for a wide critic
critic_window: 32768            # recent samples that the critic learns from
critic_segment: 8               # consecutive steps that each of the critic's targets may look ahead
critic_lambda: 0.8              # λ of the critic's TD(λ) targets
critic_average: 0.9             # weight of the past in its averaging
critic_minibatch: 1024          # samples in each of the critic's steps
critic_damping: 0.03            # added to the critic's Gauss-Newton matrix
critic_rate: 0.3                # share taken of the critic's best step
