//! Other projects' own checkers, from `tests/checkers/setup`.

use std::process::Command;

use super::{Live, Ran, World};

impl World {
    /// The Python that has Harbor and the official ACP client.
    pub fn checkers_python(&self) -> Command {
        self.program(std::env::var("TEST_CHECKERS_PYTHON").expect("tests/checkers/setup prints this"))
    }

    /// Runs Harbor's validator on a file of the workspace.
    pub fn validate_trajectory(&self, path: &str) -> Ran {
        let mut validator = self.checkers_python();
        validator.args(["-m", "harbor.utils.trajectory_validator", path]);
        Live::start(validator).finish()
    }
}
