//! The text of a device map: `0 3 2`, `@`, UUIDs, bus ids, `host:port/1`.
//!
//! `crates/placement` compiles this file too, for the preload library, so it uses only `std`.

use std::fmt;
use std::str::FromStr;

/// The variable that holds a map.
pub const DEVICES_VARIABLE: &str = "GPULANE_DEVICES";
/// The map that an ancestor has applied by renumbering CUDA's GPUs. A login script may set it again in a child.
pub const APPLIED_VARIABLE: &str = "GPULANE_DEVICES_APPLIED";

/// A parsed map. It has at least one entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    /// In the order of the virtual numbers.
    pub entries: Vec<Entry>,
}

/// One word of a map.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// As it was written.
    pub text: String,
    /// `host:port`, for the GPUs of a server.
    pub server: Option<String>,
    selector: Selector,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Selector {
    All,
    Number(usize),
    /// The first lowercase hex digits.
    Uuid(String),
    BusId((u32, u8, u8)),
}

/// What an entry can name a GPU by, besides its position in the list of its host's GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    /// As CUDA gives it.
    pub uuid: [u8; 16],
    /// PCI domain, bus and device. CUDA does not tell the function.
    pub bus_id: (u32, u8, u8),
}

/// What is wrong with a device map.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpecError {
    entry: String,
    problem: Problem,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Problem {
    Empty,
    Malformed,
    BadServer,
    OnlyServer,
    Missing { visible: usize },
    Ambiguous { matches: usize },
    Repeated { earlier: String },
    Remote,
}

impl SpecError {
    fn new(entry: &str, problem: Problem) -> Self {
        Self { entry: entry.into(), problem }
    }

    /// The entry at fault, as it was written.
    pub fn entry(&self) -> &str {
        &self.entry
    }
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = match &self.problem {
            Problem::Empty => return f.write_str("the device map is empty; \"@\" stands for all GPUs"),
            Problem::Malformed => "is not a GPU's number, UUID or bus id, nor \"@\"".into(),
            Problem::BadServer => "needs host:port before the slash".into(),
            Problem::OnlyServer => "names a server but none of its GPUs; add /0, or /@ for all".into(),
            Problem::Missing { visible } => format!("names none of the {visible} visible GPUs"),
            Problem::Ambiguous { matches } => format!("fits {matches} GPUs; give a whole UUID"),
            Problem::Repeated { earlier } => format!("names a GPU that {earlier:?} has already named"),
            Problem::Remote => "names a remote GPU, and only local ones can be used here".into(),
        };
        write!(f, "device map entry {:?} {problem}", self.entry)
    }
}

impl std::error::Error for SpecError {}

impl FromStr for Spec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let entries = words.map(Entry::parse).collect::<Result<Vec<_>, _>>()?;
        if entries.is_empty() {
            return Err(SpecError::new(text, Problem::Empty));
        }
        Ok(Self { entries })
    }
}

impl Spec {
    /// Refuses a map with a remote entry.
    pub fn require_local(&self) -> Result<(), SpecError> {
        match self.entries.iter().find(|entry| entry.server.is_some()) {
            Some(entry) => Err(SpecError::new(&entry.text, Problem::Remote)),
            None => Ok(()),
        }
    }

    /// For each virtual number, its entry and the GPU's position in what `gpus_of` gives for that entry.
    pub fn resolve<'g>(
        &self,
        gpus_of: impl Fn(&Entry) -> &'g [Identity],
    ) -> Result<Vec<(&Entry, usize)>, SpecError> {
        let mut chosen: Vec<(&Entry, usize)> = Vec::new();
        for entry in &self.entries {
            for position in entry.select(gpus_of(entry))? {
                let same = |(other, at): &&(&Entry, usize)| other.server == entry.server && *at == position;
                if let Some((earlier, _)) = chosen.iter().find(same) {
                    return Err(SpecError::new(
                        &entry.text,
                        Problem::Repeated { earlier: earlier.text.clone() },
                    ));
                }
                chosen.push((entry, position));
            }
        }
        Ok(chosen)
    }

    /// For each virtual number of a map with no remote entry, the GPU's position in `gpus`.
    pub fn resolve_local(&self, gpus: &[Identity]) -> Result<Vec<usize>, SpecError> {
        self.require_local()?;
        Ok(self.resolve(|_| gpus)?.into_iter().map(|(_, position)| position).collect())
    }
}

impl Entry {
    fn parse(text: &str) -> Result<Self, SpecError> {
        let (server, gpu) = text.split_once('/').map_or((None, text), |(server, gpu)| (Some(server), gpu));
        if server.is_some_and(|server| !is_host_and_port(server)) {
            return Err(SpecError::new(text, Problem::BadServer));
        }
        let is_server = server.is_none()
            && is_host_and_port(text)
            && !text.bytes().all(|byte| byte == b':' || byte.is_ascii_hexdigit());
        let problem = if is_server { Problem::OnlyServer } else { Problem::Malformed };
        let selector = Selector::parse(gpu).ok_or_else(|| SpecError::new(text, problem))?;
        Ok(Self { text: text.into(), server: server.map(Into::into), selector })
    }

    fn select(&self, gpus: &[Identity]) -> Result<Vec<usize>, SpecError> {
        let fits = |&position: &usize| match &self.selector {
            Selector::All => true,
            Selector::Number(number) => *number == position,
            Selector::Uuid(start) => {
                format!("{:032x}", u128::from_be_bytes(gpus[position].uuid)).starts_with(start)
            }
            Selector::BusId(bus_id) => gpus[position].bus_id == *bus_id,
        };
        let positions: Vec<_> = (0..gpus.len()).filter(fits).collect();
        match positions.len() {
            _ if self.selector == Selector::All => Ok(positions),
            1 => Ok(positions),
            0 => Err(SpecError::new(&self.text, Problem::Missing { visible: gpus.len() })),
            matches => Err(SpecError::new(&self.text, Problem::Ambiguous { matches })),
        }
    }
}

impl Selector {
    fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        if text == "@" {
            Some(Self::All)
        } else if let Some(uuid) = text.strip_prefix("gpu-").or(text.strip_prefix("mig-")) {
            let start = uuid.replace('-', "");
            let is_hex = start.bytes().all(|digit| digit.is_ascii_hexdigit());
            (is_hex && (1..=32).contains(&start.len())).then_some(Self::Uuid(start))
        } else if let Some((rest, function)) = text.split_once('.') {
            let mut parts = rest.rsplitn(3, ':');
            let (device, bus) = (number(parts.next()?, 16)?, number(parts.next()?, 16)?);
            number::<u8>(function, 8)?;
            Some(Self::BusId((number(parts.next().unwrap_or("0"), 16)?, bus, device)))
        } else {
            number(&text, 10).map(Self::Number)
        }
    }
}

fn number<T: TryFrom<u64>>(digits: &str, radix: u32) -> Option<T> {
    u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?.try_into().ok()
}

fn is_host_and_port(server: &str) -> bool {
    server.rsplit_once(':').is_some_and(|(host, port)| {
        let bracketed = host.starts_with('[') && host.ends_with(']');
        !host.is_empty() && (bracketed || !host.contains(':')) && number::<u16>(port, 10).is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last two are MIG slices of one GPU.
    const GPUS: [Identity; 4] = [
        Identity { uuid: [0xa0; 16], bus_id: (0, 0x06, 0) },
        Identity { uuid: [0xa1; 16], bus_id: (0x10000, 0x06, 0) },
        Identity { uuid: [0xb2; 16], bus_id: (0, 0x8a, 0) },
        Identity { uuid: [0xc3; 16], bus_id: (0, 0x8a, 0) },
    ];

    fn local(text: &str) -> Result<Vec<usize>, SpecError> {
        text.parse::<Spec>()?.resolve_local(&GPUS)
    }

    #[test]
    fn every_spelling_names_its_gpu() {
        assert_eq!(local("0 3 2"), Ok(vec![0, 3, 2]));
        assert_eq!(local(" 0,3, 2\n"), Ok(vec![0, 3, 2]));
        assert_eq!(local("@"), Ok(vec![0, 1, 2, 3]));
        assert_eq!(local("MIG-C3 GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"), Ok(vec![3, 1]));
        assert_eq!(local("00010000:06:00.0 06:00.0"), Ok(vec![1, 0]));
    }

    #[test]
    fn each_fault_names_its_entry() {
        for (text, entry, problem) in [
            (" , ", " , ", "is empty"),
            ("0 -1", "-1", "is not a GPU's number"),
            ("+1", "+1", "is not a GPU's number"),
            ("GPU-", "GPU-", "is not a GPU's number"),
            ("node:7000", "node:7000", "names a server but none of its GPUs"),
            ("86:00", "86:00", "is not a GPU's number"),
            ("node/1", "node/1", "needs host:port"),
            ("::1:7000/1", "::1:7000/1", "needs host:port"),
            ("0 4", "4", "none of the 4 visible"),
            ("GPU-a", "GPU-a", "fits 2 GPUs"),
            ("8A:00.0", "8A:00.0", "fits 2 GPUs"),
            ("1 GPU-a1", "GPU-a1", "that \"1\" has already"),
            ("2 @", "@", "that \"2\" has already"),
            ("0 node:7000/1", "node:7000/1", "remote GPU"),
        ] {
            let error = local(text).unwrap_err();
            assert!(error.entry() == entry && error.to_string().contains(problem), "{text}: {error}");
        }
    }

    #[test]
    fn equal_numbers_on_different_hosts_are_different_gpus() {
        let spec: Spec = "1 a:7000/1 [::1]:7000/@".parse().unwrap();
        let resolved = spec.resolve(|_| &GPUS[..2]).unwrap();
        let places: Vec<_> = resolved.iter().map(|(entry, at)| (entry.server.as_deref(), *at)).collect();
        assert_eq!(
            places,
            [(None, 1), (Some("a:7000"), 1), (Some("[::1]:7000"), 0), (Some("[::1]:7000"), 1)]
        );
    }
}
