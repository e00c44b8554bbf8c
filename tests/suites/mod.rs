mod approvals;
mod export;
mod providers;
mod turns;
