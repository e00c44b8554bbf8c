//! What a released host stored of a place must keep its meaning and its bytes.

use std::path::Path;

use turnhost_contracts::SandboxLevel;

use super::{DriverKind, PlaceRecord, mounts::Mount};

#[test]
fn the_record_of_each_kind_of_place_is_read_whole() {
    let mut places = Vec::new();
    for line in include_str!("../../../../tests/golden/sandbox-2/places.jsonl").lines() {
        let place: PlaceRecord = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&place).unwrap(), line);
        places.push((place.kind, place.level(), place.mounts_workspace()));
    }
    let expected = [
        (DriverKind::Container, SandboxLevel::Container, true),
        (DriverKind::Container, SandboxLevel::Container, false),
        (DriverKind::Ssh, SandboxLevel::Full, false),
        (DriverKind::Command, SandboxLevel::External, false),
        (DriverKind::Kubernetes, SandboxLevel::External, false),
    ];
    assert_eq!(places, expected);
}

#[test]
fn the_mounts_of_a_container_are_read_whole() {
    let json = include_str!("../../../../tests/golden/sandbox-2/mounts.json");
    let mounts: Vec<Mount> = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_string(&mounts).unwrap(), json);
    let read_only = mounts.iter().find(|mount| mount.is_read_only).unwrap();
    assert_eq!(read_only.target, Path::new("/tmp/turnhost-golden/work/.git/config"));
}
