mod approvals;
mod export;
mod lanes;
mod providers;
mod turns;
