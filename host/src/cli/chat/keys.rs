//! Turns the bytes that a terminal sends into keys and pasted text.

use termion::event::Key;

use crate::cli::keyboard::byte;

const ESCAPE: u8 = 0x1b;
const PASTE_END: &[u8] = b"\x1b[201~";

pub enum Input {
    Key(Key),
    Paste(String),
}

/// The next input, unless the terminal is gone. A key that has no meaning here is `Key::Null`.
pub async fn next() -> Option<Input> {
    let key = match byte().await? {
        ESCAPE => match byte().await? {
            b'[' | b'O' => return sequence().await,
            letter => Key::Alt(letter.into()),
        },
        b'\r' | b'\n' => Key::Char('\n'),
        b'\t' => Key::Char(' '),
        0x7f => Key::Backspace,
        control @ ..b' ' => Key::Ctrl((control | 0x60).into()),
        first => {
            let mut bytes = vec![first];
            while str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none()) {
                bytes.push(byte().await?);
            }
            String::from_utf8_lossy(&bytes).chars().find(|c| !c.is_control()).map_or(Key::Null, Key::Char)
        }
    };
    Some(Input::Key(key))
}

/// The rest of a control sequence, up to its final byte.
async fn sequence() -> Option<Input> {
    let mut bytes = Vec::new();
    while bytes.last().is_none_or(|last| (b' '..b'@').contains(last)) {
        bytes.push(byte().await?);
    }
    Some(Input::Key(match &bytes[..] {
        b"200~" => return paste().await,
        b"A" => Key::Up,
        b"B" => Key::Down,
        b"C" => Key::Right,
        b"D" => Key::Left,
        b"H" | b"1~" | b"7~" => Key::Home,
        b"F" | b"4~" | b"8~" => Key::End,
        b"3~" => Key::Delete,
        b"1;3C" | b"1;5C" => Key::Alt('f'),
        b"1;3D" | b"1;5D" => Key::Alt('b'),
        _ => Key::Null,
    }))
}

async fn paste() -> Option<Input> {
    let mut bytes = Vec::new();
    while !bytes.ends_with(PASTE_END) {
        bytes.push(byte().await?);
    }
    let text = String::from_utf8_lossy(&bytes[..bytes.len() - PASTE_END.len()]);
    Some(Input::Paste(text.replace("\r\n", "\n").replace('\r', "\n")))
}
