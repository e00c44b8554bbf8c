//! Checks and merges what the file and its profiles say of rules, hosts, grants, variables and the sandbox.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use turnhost_contracts::{Error, Rule};

use super::{
    file::{ConfigFile, Layer, ProfileTable},
    values::{PathResolver, Rank},
};
use crate::{
    nearest::nearest,
    network::{CredentialSettings, HostPattern},
    policy::check_rule,
    sandbox::{Allowances, Environment},
    secret::names_a_secret,
};

pub(super) fn rules(file: &ConfigFile, layer: &Layer<'_>) -> Result<Vec<Rule>, Error> {
    let checked = layer.rules.iter().map(|rule| {
        check_rule(rule.get_ref())
            .map(|()| rule.get_ref().clone())
            .map_err(|error| file.error(rule.span(), error))
    });
    checked.collect()
}

pub(super) fn hosts(file: &ConfigFile, layers: &[Layer<'_>]) -> Result<Vec<String>, Error> {
    let checked = layers.iter().flat_map(|layer| layer.allow_hosts).map(|host| {
        match host.get_ref().parse::<HostPattern>() {
            Ok(_) => Ok(host.get_ref().clone()),
            Err(error) => Err(file.error(host.span(), error)),
        }
    });
    checked.collect()
}

pub(super) fn grants(
    file: &ConfigFile,
    profiles: &[&ProfileTable],
    declared: &BTreeMap<String, CredentialSettings>,
) -> Result<Vec<String>, Error> {
    let checked = profiles.iter().flat_map(|profile| &profile.credentials).map(|name| {
        if declared.contains_key(name.get_ref()) {
            return Ok(name.get_ref().clone());
        }
        let hint = nearest(name.get_ref(), declared.keys().map(String::as_str));
        Err(file.error(name.span(), format!("there is no credential {:?}; {hint}", name.get_ref())))
    });
    checked.collect()
}

/// The variables whose values are not masked. Those that can only hold a real secret are refused.
pub(super) fn plain_variables(file: &ConfigFile) -> Result<BTreeSet<String>, Error> {
    const ALWAYS_SECRET: [&str; 4] = ["TURNHOST_TOKEN", "TURNHOST_STORE", "TURNHOST_BASE_URL", "PGPASSWORD"];
    let checked = file.tables.plain_variables.iter().map(|spanned| {
        let name = spanned.get_ref();
        let is_credential = file.tables.credentials.values().any(|credential| credential.from_env == *name)
            || file.tables.webhooks.values().any(|webhook| webhook.secret_env == *name);
        if !names_a_secret(name) {
            Err(file
                .error(spanned.span(), "plain_variables must hold the names of variables, not their values"))
        } else if is_credential || ALWAYS_SECRET.contains(&name.as_str()) {
            Err(file
                .error(spanned.span(), format!("{name} is always masked; remove it from plain_variables")))
        } else {
            Ok(name.clone())
        }
    });
    checked.collect()
}

pub(super) fn environment(file: &ConfigFile, layers: &[Layer<'_>]) -> Result<Environment, Error> {
    let mut merged = Environment::default();
    for (name, value) in layers.iter().rev().flat_map(|layer| layer.env) {
        let entry = Environment::new([(name.clone(), value.get_ref().clone())]);
        merged = entry
            .and_then(|entry| Environment::merge(&[&merged, &entry]))
            .map_err(|e| file.error(value.span(), e))?;
    }
    Ok(merged)
}

/// Paths add up over the layers, and the first layer that sets a limit wins.
pub(super) fn allowances(layers: &[Layer<'_>], paths: &PathResolver<'_>) -> Allowances {
    let tables = || layers.iter().map(|layer| layer.sandbox);
    let resolve = |path: &PathBuf| paths.resolve(path, Rank::File);
    Allowances {
        readable: tables().flat_map(|table| &table.readable).map(resolve).collect(),
        writable: tables().flat_map(|table| &table.writable).map(resolve).collect(),
        max_processes: tables().find_map(|table| table.max_processes),
        max_memory_mib: tables().find_map(|table| table.max_memory_mib),
        max_file_mib: tables().find_map(|table| table.max_file_mib),
        max_output_mib: tables().find_map(|table| table.max_output_mib),
        max_copy_mib: tables().find_map(|table| table.max_copy_mib),
        max_copy_files: tables().find_map(|table| table.max_copy_files),
        max_snapshot_file_mib: tables().find_map(|table| table.max_snapshot_file_mib),
        max_snapshot_mib: tables().find_map(|table| table.max_snapshot_mib),
        max_snapshot_files: tables().find_map(|table| table.max_snapshot_files),
    }
}
