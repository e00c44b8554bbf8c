//! A command at a pseudo-terminal, which is its controlling terminal and all three of its streams.

use std::{
    fs::File,
    io::{Read, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    process::Child,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Signal, ioctl_tiocsctty, kill_process, setsid},
};

use super::World;

const HANG: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };

/// Dropping it hangs up, which ends the command.
pub struct Terminal {
    child: Child,
    screen: File,
    shown: Vec<u8>,
}

impl Terminal {
    #[expect(unsafe_code)]
    pub fn start(world: &World, arguments: &[&str]) -> Self {
        let open = |path: &str| {
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path).unwrap()
        };
        let (screen, mut number) = (open("/dev/ptmx"), 0u32);
        // SAFETY: the descriptor is open, and the request writes one integer.
        let is_ready = unsafe {
            libc::unlockpt(screen.as_raw_fd()) == 0
                && libc::ioctl(screen.as_raw_fd(), libc::TIOCGPTN, &mut number) == 0
        };
        assert!(is_ready);
        let peer = || open(&format!("/dev/pts/{number}"));
        let mut command = world.command(arguments);
        command.env("TERM", "xterm");
        // SAFETY: between fork and exec, this makes two system calls and allocates nothing.
        unsafe { command.pre_exec(|| Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?)) };
        let child = command.stdin(peer()).stdout(peer()).stderr(peer()).spawn().unwrap();
        Self { child, screen, shown: Vec::new() }
    }

    /// Waits for `ending`, and gives what was shown since the last wait.
    #[track_caller]
    pub fn until(&mut self, ending: &str) -> String {
        let start = self.shown.len();
        while !self.shown[start..].ends_with(ending.as_bytes()) {
            assert!(self.read(1), "no {ending:?} in {}", String::from_utf8_lossy(&self.shown));
        }
        String::from_utf8_lossy(&self.shown[start..]).into_owned()
    }

    pub fn press(&mut self, keys: &str) {
        self.screen.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for a question and types a line. Gives what was shown since the last one.
    #[track_caller]
    pub fn answer(&mut self, line: &str) -> String {
        let shown = self.until("[p]ark: ");
        self.press(&format!("{line}\r"));
        shown
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Asserts that the command exits with `code`, and leaves a terminal that edits and shows lines.
    #[track_caller]
    #[expect(unsafe_code)]
    pub fn finish(mut self, code: i32) -> String {
        while self.read(4096) {}
        let shown = String::from_utf8_lossy(&self.shown).into_owned();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{shown}");
        // SAFETY: zero is a value for each field, and the pointer is valid for the call.
        let settings = unsafe {
            let mut settings: libc::termios = std::mem::zeroed();
            libc::tcgetattr(self.screen.as_raw_fd(), &mut settings);
            settings
        };
        assert_eq!(settings.c_lflag & (libc::ICANON | libc::ECHO), libc::ICANON | libc::ECHO);
        shown
    }

    /// Reads up to `bytes_max`, and says whether there was anything. A terminal ends once its last user has gone.
    #[track_caller]
    fn read(&mut self, bytes_max: usize) -> bool {
        let ready = poll(&mut [PollFd::new(&self.screen, PollFlags::IN)], Some(&HANG));
        assert_ne!(ready, Ok(0), "the command hangs after:\n{}", String::from_utf8_lossy(&self.shown));
        let mut bytes = vec![0; bytes_max];
        let count = self.screen.read(&mut bytes).unwrap_or(0);
        self.shown.extend(&bytes[..count]);
        count > 0
    }
}
