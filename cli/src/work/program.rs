//! Finds out, without running it, whether a command can be started.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

/// As much of a `#!` line as Linux reads.
const HEAD_BYTES: u64 = 256;

pub(super) fn check(program: &OsStr) -> Result<()> {
    let checked = find(program).and_then(check_interpreter);
    checked.with_context(|| format!("cannot start {program:?}"))
}

fn find(program: impl AsRef<OsStr>) -> Result<PathBuf> {
    let program = program.as_ref();
    which::which(program).or_else(|_| match std::fs::metadata(program) {
        Ok(file) if file.is_file() && program.as_encoded_bytes().contains(&b'/') => {
            bail!("it is not executable")
        }
        Ok(file) if file.is_file() => bail!("it is not on the PATH; write ./ before a file in this folder"),
        _ => bail!("there is no such program"),
    })
}

/// A missing interpreter behind `env` would look like a command that fails on every message.
fn check_interpreter(path: PathBuf) -> Result<()> {
    let mut head = Vec::new();
    // A program may be executable and not readable.
    let Ok(_) = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head)) else {
        return Ok(());
    };
    let head = String::from_utf8_lossy(&head);
    let Some(line) = head.split('\n').next().and_then(|line| line.strip_prefix("#!")) else {
        ensure!(head.contains('\0'), "a script must begin with a line such as #!/bin/sh");
        return Ok(());
    };
    ensure!(!line.ends_with('\r'), "the script has Windows line endings");
    let mut words = line.split_ascii_whitespace();
    let interpreter = words.next().unwrap_or_default();
    let behind_env = words.find(|word| *word != "-S").filter(|_| interpreter.ends_with("/env"));
    for name in [interpreter]
        .into_iter()
        .chain(behind_env.filter(|word| !word.starts_with('-') && !word.contains('=')))
    {
        find(name).with_context(|| format!("its interpreter is {name:?}"))?;
    }
    Ok(())
}
