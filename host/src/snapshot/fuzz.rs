//! Fuzzes the stored forms of trees and contents.

use std::path::Component;

use turnhost_checkpoints::Blob;
use turnhost_executor::item;

use super::{
    blobs::{Content, hash_of},
    trees::{HashTree, Items, Node},
};
use crate::fuzz::Parser;

pub(crate) const NODES: Parser = Parser {
    seeds: &[
        b"L1a\0d\x01\xeda/link\0l../b\0.git\0xg",
        b"L1b\0f\x01\xa4\0\0\0\0\0\0\0\x030123456789abcdef0123456789abcdefgone\0-",
        b"B10123456789abcdef0123456789abcdef",
    ],
    check: nodes,
};

fn unpack(bytes: &[u8]) -> Option<Node> {
    Node::unpack(Blob { hash: hash_of(bytes), data: [&[0][..], bytes].concat() }).ok()
}

/// A leaf has one spelling, no path of it leaves the workspace, and a tree of its items gives them back.
fn nodes(bytes: &[u8]) {
    let Some(Node::Leaf(items)) = unpack(bytes) else { return };
    let mut encoded = b"L1".to_vec();
    for (path, found) in item::decode(&bytes[2..], usize::MAX).unwrap() {
        item::encode(&path, found.as_ref(), &mut encoded);
    }
    assert_eq!(encoded, bytes);

    let mut tree = HashTree::default();
    for (path, found) in &items {
        assert!(path.as_path().components().all(|part| matches!(part, Component::Normal(_))), "{path:?}");
        tree.set(path, Some(found.clone()));
    }
    let (mut written, mut read) = (Vec::new(), Items::new());
    tree.root(&mut written);
    for (_, node) in written {
        if let Node::Leaf(found) = unpack(&node).unwrap() {
            read.extend(found);
        }
    }
    assert_eq!(read, items.into_iter().collect::<Items>());
}

/// The content `abc` as it is and compressed, and a list of one chunk.
pub(crate) const BLOBS: Parser = Parser {
    seeds: &[
        b"\0abc",
        b"\x01\x78\x01\x01\x03\x00\xfc\xffabc\x02\x4d\x01\x27",
        b"\x020123456789abcdef0123456789abcdef",
    ],
    check: blobs,
};

/// A blob gives no content but the one that it is named for.
fn blobs(bytes: &[u8]) {
    if let Ok(Content::Bytes(content)) = Content::unpack(Blob { hash: hash_of(b"abc"), data: bytes.to_vec() })
    {
        assert_eq!(content, b"abc");
    }
}
