//! The frames that cross the pipe, and their bytes.

const HEADER_BYTES: usize = 9;
pub(crate) const DATA_BYTES_MAX: usize = 64 * 1024;
/// Room for the longest command line that Linux takes.
pub(crate) const REQUEST_BYTES_MAX: usize = 4 * 1024 * 1024;

/// On the pipe: its kind in one byte, a stream's number and the payload's length in four each, and the payload.
#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    /// Opens `count` streams, numbered from `stream`, for a request in JSON.
    Open {
        stream: u32,
        count: u8,
        request: &'a [u8],
    },
    Data {
        stream: u32,
        bytes: &'a [u8],
    },
    /// The reader has taken this many bytes, so as many more may be sent.
    Credit {
        stream: u32,
        bytes: u32,
    },
    /// The sender has written all.
    Finish {
        stream: u32,
    },
    /// The sender neither writes nor reads any more.
    Close {
        stream: u32,
    },
    /// The executor may live for this long unless another comes. It sends each one back.
    Heartbeat {
        ms: u32,
    },
}

impl<'a> Frame<'a> {
    pub fn encode(&self, into: &mut Vec<u8>) {
        let (kind, stream, first, rest): (u8, u32, &[u8], &[u8]) = match *self {
            Self::Open { stream, count, request } => (0, stream, &[count], request),
            Self::Data { stream, bytes } => (1, stream, &[], bytes),
            Self::Credit { stream, bytes } => (2, stream, &bytes.to_be_bytes(), &[]),
            Self::Finish { stream } => (3, stream, &[], &[]),
            Self::Close { stream } => (4, stream, &[], &[]),
            Self::Heartbeat { ms } => (5, 0, &ms.to_be_bytes(), &[]),
        };
        let length = (first.len() + rest.len()) as u32;
        for part in [&[kind][..], &stream.to_be_bytes(), &length.to_be_bytes(), first, rest] {
            into.extend_from_slice(part);
        }
    }

    /// The frame that `bytes` start with and its length, or `None` if more is to come.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, &'static str> {
        let Some(&[kind, a, b, c, d, e, f, g, h]) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let stream = u32::from_be_bytes([a, b, c, d]);
        let length = u32::from_be_bytes([e, f, g, h]) as usize;
        if length > if kind == 0 { REQUEST_BYTES_MAX } else { DATA_BYTES_MAX } {
            return Err("a frame is too long");
        }
        let Some(payload) = bytes.get(HEADER_BYTES..HEADER_BYTES + length) else { return Ok(None) };
        let frame = match (kind, payload) {
            (0, [count, request @ ..]) => Self::Open { stream, count: *count, request },
            (1, bytes) => Self::Data { stream, bytes },
            (2, &[a, b, c, d]) => Self::Credit { stream, bytes: u32::from_be_bytes([a, b, c, d]) },
            (3, []) => Self::Finish { stream },
            (4, []) => Self::Close { stream },
            (5, &[a, b, c, d]) if stream == 0 => Self::Heartbeat { ms: u32::from_be_bytes([a, b, c, d]) },
            _ => return Err("a frame is malformed"),
        };
        Ok(Some((frame, HEADER_BYTES + length)))
    }
}
