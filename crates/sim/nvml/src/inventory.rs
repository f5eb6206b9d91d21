//! The machine's GPUs in NVML's order, and handles to them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpulane_machine::{Gpu, Machine, uuid_text};

use crate::abi::{Result, Status};

/// `nvmlDevice_t`: one more than an index into [`Inventory::devices`], so that null is invalid.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Handle(usize);

pub(crate) struct Inventory {
    pub machine: Machine,
    /// The whole GPUs by bus id, then the MIG slices.
    devices: Vec<Device>,
}

pub(crate) struct Device {
    pub handle: Handle,
    /// Its index in the machine. That of its first slice for a GPU in MIG mode.
    pub position: usize,
    pub gpu: Gpu,
    pub parent: Option<Handle>,
    pub slices: Vec<Handle>,
}

impl Device {
    pub fn uuid(&self) -> String {
        format!("{}-{}", if self.parent.is_some() { "MIG" } else { "GPU" }, uuid_text(&self.gpu.uuid))
    }

    /// The index of a whole GPU.
    pub fn index(&self) -> u32 {
        self.handle.0 as u32 - 1
    }
}

static INVENTORY: OnceLock<Option<Inventory>> = OnceLock::new();
/// NVML counts its initialisations.
static USERS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn start() -> Result<()> {
    let load =
        || Machine::from_environment().ok().filter(|machine| !machine.without_nvml).map(Inventory::new);
    INVENTORY.get_or_init(load).as_ref().ok_or(Status::DriverNotLoaded)?;
    USERS.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

pub(crate) fn stop() -> Result<()> {
    let left = USERS.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |users| users.checked_sub(1));
    left.map(drop).map_err(|_| Status::Uninitialized)
}

pub(crate) fn inventory() -> Result<&'static Inventory> {
    let started = USERS.load(Ordering::SeqCst) > 0;
    INVENTORY.get().and_then(Option::as_ref).filter(|_| started).ok_or(Status::Uninitialized)
}

impl Inventory {
    fn new(machine: Machine) -> Self {
        let mut by_bus_id: Vec<_> = machine.gpus.iter().enumerate().collect();
        by_bus_id.sort_by_key(|(_, gpu)| gpu.bus_id);
        let cards: Vec<_> = by_bus_id.chunk_by(|(_, a), (_, b)| a.bus_id == b.bus_id).collect();

        let (mut devices, mut slices) = (Vec::new(), Vec::new());
        for members in &cards {
            let (position, first) = members[0];
            let handle = Handle(devices.len() + 1);
            let mut card = Device { handle, position, gpu: first.clone(), parent: None, slices: Vec::new() };
            if let Some(uuid) = first.mig_parent {
                card.gpu.uuid = uuid;
                card.gpu.name.truncate(first.name.find(" MIG ").unwrap_or(first.name.len()));
                card.gpu.memory_bytes = members.iter().map(|(_, slice)| slice.memory_bytes).sum();
                for &(position, gpu) in *members {
                    let (handle, parent) = (Handle(cards.len() + slices.len() + 1), Some(handle));
                    card.slices.push(handle);
                    slices.push(Device { handle, position, gpu: gpu.clone(), parent, slices: Vec::new() });
                }
            }
            devices.push(card);
        }
        devices.append(&mut slices);
        Self { machine, devices }
    }

    pub fn cards(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.parent.is_none())
    }

    pub fn find(&self, matches: impl Fn(&Device) -> bool) -> Result<Handle> {
        self.devices.iter().find(|device| matches(device)).map(|device| device.handle).ok_or(Status::NotFound)
    }
}

impl Handle {
    /// A whole GPU or a MIG slice.
    pub fn device(self) -> Result<&'static Device> {
        inventory()?.devices.get(self.0.wrapping_sub(1)).ok_or(Status::InvalidArgument)
    }

    /// A whole GPU: most questions cannot be asked of a slice.
    pub fn card(self) -> Result<&'static Device> {
        Some(self.device()?).filter(|device| device.parent.is_none()).ok_or(Status::InvalidArgument)
    }
}
