//! Paths as people write them, and where they really lead.

use std::io;
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: usize = 40;

/// Replaces a leading `~` or `$NAME`. `None` if that is not set.
pub fn expand(path: &Path) -> Option<PathBuf> {
    let mut parts = path.iter();
    let start = match parts.next().and_then(|first| first.to_str()) {
        Some("~") => std::env::home_dir()?,
        Some(first) if first.starts_with('$') && first.len() > 1 && !first.contains(['=', '\0']) => {
            std::env::var_os(&first[1..]).filter(|value| !value.is_empty())?.into()
        }
        _ => return Some(path.into()),
    };
    Some(start.iter().chain(parts).collect())
}

#[derive(Clone, Debug)]
pub struct Resolved {
    /// Free of links. If the path does not exist, this ends at its first missing part.
    pub real: PathBuf,
    pub exists: bool,
    /// `real` ends early, at a file or at a folder that the user may not enter. A script could change that.
    pub is_barred: bool,
    /// Each link on the way, with its text.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// Follows an absolute path.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    let mut found = Resolved { real: "/".into(), exists: true, is_barred: false, links: Vec::new() };
    follow(path, &mut found)?;
    Ok(Resolved { real: super::os::spelled(found.real), ..found })
}

fn follow(path: &Path, found: &mut Resolved) -> io::Result<()> {
    for part in path.components() {
        match part {
            _ if !found.exists || found.is_barred => break,
            Component::RootDir | Component::Prefix(_) => found.real.push(part),
            Component::ParentDir => drop(found.real.pop()),
            Component::CurDir => {}
            Component::Normal(name) => {
                found.real.push(name);
                match found.real.symlink_metadata().map(|facts| facts.is_symlink()) {
                    Ok(false) => {}
                    Ok(true) if found.links.len() == MAX_LINKS => {
                        return Err(io::Error::other("Too many levels of symbolic links"));
                    }
                    Ok(true) => {
                        let target = std::fs::read_link(&found.real)?;
                        found.links.push((found.real.clone(), target.clone()));
                        found.real.pop();
                        follow(&target, found)?;
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound => found.exists = false,
                    Err(error)
                        if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotADirectory) =>
                    {
                        found.is_barred = found.real.pop()
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Ok(())
}
