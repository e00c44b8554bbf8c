mod approvals;

mod turns;
