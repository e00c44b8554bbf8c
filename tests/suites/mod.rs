mod approvals;
mod export;
mod lanes;
mod llama;
mod long_runs;
mod providers;
mod retries;
mod turns;
