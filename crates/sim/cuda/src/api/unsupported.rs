//! Functions that cudarc looks up and the simulator does not model. They exist because cudarc
//! panics on a missing symbol. They read no argument, so they declare none.

use crate::error::Error;

macro_rules! unsupported {
    ($($name:ident),* $(,)?) => {
        api! { $(fn $name() |_driver| { Err(Error::NOT_SUPPORTED) })* }
    };
}

unsupported! {
    cuDestroyExternalMemory,
    cuExternalMemoryGetMappedBuffer,

    cuImportExternalMemory,
    cuModuleGetGlobal_v2,
    cuOccupancyAvailableDynamicSMemPerBlock,
    cuOccupancyMaxActiveClusters,
    cuOccupancyMaxPotentialClusterSize,
    cuProfilerStart,
    cuProfilerStop,
}
