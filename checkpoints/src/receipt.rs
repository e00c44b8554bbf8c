//! Receipts: a run's journal as signed JSON lines. `docs/receipts.md` is the normative description.

use serde::{Deserialize, Serialize};
use turnhost_contracts::{
    Error, ErrorCode, RunId, RunStatus,
    record::{Content, Record},
};

use crate::{Hash, PublicKey, Row, RunSecret, Signature, SigningKey, too_new};

const FORMAT: &str = "turnhost-receipt";
const RECEIPT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    v: u32,
    run: RunId,
    status: RunStatus,
    content: bool,
}

/// Every record's hash is signed, and not only the last, so that the first difference can be named.
#[derive(Serialize, Deserialize)]
struct Trailer {
    hashes: Vec<Hash>,
}

/// Writes a receipt, a row at a time.
pub struct ReceiptWriter {
    header: String,
    text: String,
    hashes: Vec<Hash>,
    /// Gives the salts, if content is included.
    secret: Option<RunSecret>,
}

/// What a receipt that verifies vouches for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// The run.
    pub run: RunId,
    /// Where it stood when the receipt was made.
    pub status: RunStatus,
    /// The number of records.
    pub records: usize,
    /// Whether the receipt includes their content.
    pub content: bool,
}

impl ReceiptWriter {
    /// Begins the receipt of `run`. With its `secret`, the receipt includes content.
    pub fn new(run: RunId, status: RunStatus, secret: Option<RunSecret>) -> Self {
        let header = line(&Header {
            format: FORMAT.to_owned(),
            v: RECEIPT_VERSION,
            run,
            status,
            content: secret.is_some(),
        });
        Self { text: header.clone(), header, hashes: Vec::new(), secret }
    }

    /// Adds the next row.
    pub fn push(&mut self, row: &Row) {
        self.text.extend([&row.body, "\n"]);
        if let Some((content, secret)) = row.content.as_ref().zip(self.secret.as_ref()) {
            self.text.extend([
                r#"{"salt":""#,
                &hex::encode(secret.salt(row.seq)),
                r#"","content":"#,
                content,
                "}\n",
            ]);
        }
        self.hashes.push(row.hash);
    }

    /// Signs the receipt.
    pub fn finish(self, key: &SigningKey) -> String {
        let trailer = line(&Trailer { hashes: self.hashes });
        let signature = key.sign((self.header + &trailer).as_bytes());
        self.text + &trailer + &line(&signature)
    }
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it has only text keys") + "\n"
}

/// Checks that `key` signed exactly this receipt.
pub fn verify_receipt(receipt: &[u8], key: &PublicKey) -> Result<Verified, Error> {
    check(receipt, key, |_, _| {})
}

/// The same, and passes each record that this version knows to `visit`. They count only if there is no error.
pub fn read_receipt(
    receipt: &[u8],
    key: &PublicKey,
    mut visit: impl FnMut(Record, Option<Content>),
) -> Result<Verified, Error> {
    #[derive(Deserialize)]
    struct ContentLine {
        content: Content,
    }
    check(receipt, key, |body, content| {
        if let Some(record) = parse(body) {
            visit(record, content.and_then(parse::<ContentLine>).map(|line| line.content));
        }
    })
}

/// `visit` gets the line of each record, and that of its content.
fn check(
    receipt: &[u8],
    key: &PublicKey,
    mut visit: impl FnMut(&[u8], Option<&[u8]>),
) -> Result<Verified, Error> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(receipt);
    if is_malformed {
        return Err(refused("it is not valid text"));
    }
    let receipt = text.as_bytes().trim_ascii_end();
    let lines: Vec<_> =
        receipt.split(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line)).collect();
    let header = read_header(lines[0])?;
    let sealed = match &lines[1..] {
        [records @ .., trailer, signature] => parse::<Trailer>(trailer)
            .zip(parse::<Signature>(signature))
            .map(|seal| (records, *trailer, *signature, seal)),
        _ => None,
    };
    let Some((records, trailer, signature_line, (Trailer { hashes }, signature))) = sealed else {
        let last = lines[1..].iter().filter_map(|line| parse::<Fields>(line)?.seq).next_back().unwrap_or(0);
        return Err(refused(format!(
            "it is cut off or damaged after record {last}, where its signature should follow"
        )));
    };
    key.verify(&[lines[0], b"\n", trailer, b"\n"].concat(), &signature)
        .map_err(|problem| refused(format!("it {problem}")))?;
    if line(&signature).trim_end().as_bytes() != signature_line {
        return Err(refused("its signature's line has been changed"));
    }

    let mut lines = records.iter();
    let mut previous = Hash::genesis(header.run);
    for (hash, seq) in hashes.iter().zip(1..) {
        let body = lines.next().ok_or_else(|| refused(format!("record {seq} is missing")))?;
        if std::str::from_utf8(body).map(|body| Hash::of(&previous.0, body)) != Ok(*hash) {
            return Err(refused(format!("record {seq} differs from the one that was signed")));
        }
        let digest = parse::<Fields>(body).and_then(|fields| fields.content).filter(|_| header.content);
        let content = digest.and_then(|_| lines.next().copied());
        if digest != content.and_then(content_digest) {
            return Err(refused(format!("the content of record {seq} differs from what was signed")));
        }
        visit(body, content);
        previous = *hash;
    }
    if lines.next().is_some() {
        return Err(refused(format!("a line after record {} was not signed", hashes.len())));
    }
    Ok(Verified { run: header.run, status: header.status, records: hashes.len(), content: header.content })
}

/// What verifying needs of a record.
#[derive(Deserialize)]
struct Fields {
    seq: Option<u64>,
    content: Option<Hash>,
}

fn read_header(line: &[u8]) -> Result<Header, Error> {
    #[derive(Deserialize)]
    struct Kind {
        format: String,
        v: u32,
    }
    match parse::<Kind>(line).filter(|kind| kind.format == FORMAT) {
        Some(Kind { v, .. }) if v > RECEIPT_VERSION => Err(too_new("the receipt", v, RECEIPT_VERSION)),
        kind => kind.and(parse(line)).ok_or_else(|| {
            refused(
                "its first line is not a receipt's header; export a run in the format `receipt` to get one",
            )
        }),
    }
}

fn content_digest(line: &[u8]) -> Option<Hash> {
    let (salt, rest) = std::str::from_utf8(line).ok()?.strip_prefix(r#"{"salt":""#)?.split_at_checked(32)?;
    let content = rest.strip_prefix(r#"","content":"#)?.strip_suffix('}')?;
    hex::decode(salt).ok().filter(|bytes| hex::encode(bytes) == salt).map(|salt| Hash::of(&salt, content))
}

fn parse<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Option<T> {
    serde_json::from_slice(line).ok()
}

fn refused(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::ReceiptInvalid, format!("the receipt does not verify: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Chain, Entry};

    const KEY: [u8; 32] = [7; 32];

    fn receipt(with_content: bool) -> String {
        let (run, secret) = (RunId::from_random([1; 16]), RunSecret::new([2; 32]));
        let mut chain = Chain::new(run, secret.clone());
        let mut writer = ReceiptWriter::new(run, RunStatus::Completed, with_content.then_some(secret));
        for seq in 1..=3 {
            let content = (seq != 2).then(|| Content::Stderr(format!("private é {seq}")));
            writer.push(&chain.append(&Entry {
                seq,
                at: 5,
                record: Record::WorkerFaulted { cause: "c".into() },
                content,
            }));
        }
        writer.finish(&SigningKey::from_seed(KEY))
    }

    fn verify(receipt: &[u8]) -> Result<Verified, Error> {
        verify_receipt(receipt, &SigningKey::from_seed(KEY).public())
    }

    #[test]
    fn no_byte_can_change_and_no_end_can_be_cut_off() {
        for with_content in [true, false] {
            let valid = receipt(with_content).into_bytes();
            assert_eq!(
                verify(&valid).map(|verified| (verified.records, verified.content)),
                Ok((3, with_content))
            );
            for index in 0..valid.len() - 1 {
                assert!(verify(&valid[..index]).is_err(), "cut at {index}");
                for bit in [0x01, 0x20, 0x80] {
                    let mut changed = valid.clone();
                    changed[index] ^= bit;
                    assert!(verify(&changed).is_err(), "{}", String::from_utf8_lossy(&changed));
                }
            }
        }
    }

    #[test]
    fn the_first_record_that_differs_is_named() {
        let valid = receipt(true);
        let problem = |order: &[usize]| {
            let lines: Vec<_> = valid.lines().collect();
            verify(order.iter().map(|index| lines[*index]).collect::<Vec<_>>().join("\n").as_bytes())
                .unwrap_err()
                .message
        };
        assert!(problem(&[0, 1, 2, 4, 5, 6, 7]).contains("record 2 differs"));
        assert!(problem(&[0, 1, 2, 4, 5, 3, 6, 7]).contains("record 2 differs"));
        assert!(problem(&[0, 1, 2, 3, 4, 6, 7]).contains("content of record 3"));
        assert!(problem(&[0, 1, 2, 3, 6, 7]).contains("record 3 is missing"));
        assert!(problem(&[0, 1, 2, 3, 4, 5, 3, 6, 7]).contains("after record 3 was not signed"));
        assert!(problem(&[0, 1, 2, 3]).contains("cut off or damaged after record 2"));
    }

    #[test]
    fn line_endings_do_not_matter_and_the_key_and_version_do() {
        let valid = receipt(false);
        assert!(!valid.contains("private") && !valid.contains("salt"));
        assert!(verify(format!("\u{feff}{}", valid.replace('\n', "\r\n")).as_bytes()).is_ok());
        let other = verify_receipt(valid.as_bytes(), &SigningKey::from_seed([8; 32]).public());
        assert!(other.unwrap_err().message.contains("signed by the key"));
        assert_eq!(
            verify(valid.replacen(r#""v":1"#, r#""v":2"#, 1).as_bytes()).unwrap_err().code,
            ErrorCode::FormatTooNew
        );
    }
}
