mod approvals;
mod providers;
mod turns;
