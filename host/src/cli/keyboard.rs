//! The terminal on stdin.
//!
//! Nothing here reads ahead or leaves a read behind. So a key belongs to whoever asks next, and [`discard`] is exact.
//! Only chat's line editor keeps what came in one read with its line, for its own next line.

use std::{
    io,
    mem::MaybeUninit,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{Interest, unix::AsyncFd};

/// While this is on, the terminal puts marks around what is pasted.
const BRACKETED_PASTE_ON: &[u8] = b"\x1b[?2004h";
const BRACKETED_PASTE_OFF: &[u8] = b"\x1b[?2004l";
/// What a terminal holds of one line.
const LINE_BYTES_MAX: usize = 4096;
const POLL: Duration = Duration::from_millis(20);

/// The terminal's own settings, while they are changed.
static SAVED: Mutex<Option<libc::termios>> = Mutex::new(None);

/// Has the terminal pass on each key at once, and not show it. Ctrl-C and Ctrl-Z still send their signals.
pub fn by_key() {
    let Some(mut settings) = settings().filter(|it| it.c_lflag & (libc::ICANON | libc::ECHO) != 0) else {
        return;
    };
    SAVED.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(settings);
    settings.c_lflag &= !(libc::ICANON | libc::ECHO);
    // A pasted CRLF would become two newlines.
    settings.c_iflag &= !libc::ICRNL;
    settings.c_cc[libc::VMIN] = 1;
    settings.c_cc[libc::VTIME] = 0;
    apply(&settings, BRACKETED_PASTE_ON);
}

/// Undoes [`by_key`].
pub fn by_line() {
    if let Some(saved) = SAVED.lock().unwrap_or_else(PoisonError::into_inner).take() {
        apply(&saved, BRACKETED_PASTE_OFF);
    }
}

/// Waits until a key has been pressed, and leaves it unread.
pub async fn key_waits() {
    by_key();
    input_waits().await;
}

/// The next line as the terminal itself edits it, unless input has ended. Cancel-safe.
pub async fn line() -> Option<String> {
    input_waits().await;
    let mut bytes = [0; LINE_BYTES_MAX];
    let count = rustix::io::read(io::stdin(), &mut bytes).ok().filter(|count| *count > 0)?;
    Some(String::from_utf8_lossy(&bytes[..count]).into_owned())
}

/// Drops what has been typed and not read.
#[expect(unsafe_code)]
pub fn discard() {
    // SAFETY: it takes no pointers, and on any descriptor but a terminal it only fails.
    unsafe { libc::tcflush(libc::STDIN_FILENO, libc::TCIFLUSH) };
}

#[expect(unsafe_code)]
async fn input_waits() {
    let stdin = io::stdin();
    while !matches!(poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec::default())), Ok(1)) {
        // SAFETY: nothing closes or replaces stdin.
        match unsafe { AsyncFd::register_with_interest(io::stdin(), Interest::READABLE) } {
            Ok(watched) => drop(watched.readable().await),
            Err(_) => tokio::time::sleep(POLL).await,
        }
    }
}

#[expect(unsafe_code)]
fn settings() -> Option<libc::termios> {
    let mut settings = MaybeUninit::zeroed();
    // SAFETY: the pointer is valid for the call, and a `termios` is only integers, for which zero is a value.
    unsafe {
        (libc::tcgetattr(libc::STDIN_FILENO, settings.as_mut_ptr()) == 0).then(|| settings.assume_init())
    }
}

#[expect(unsafe_code)]
fn apply(settings: &libc::termios, control: &[u8]) {
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, settings) };
    _ = rustix::io::write(io::stderr(), control);
}
