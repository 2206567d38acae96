module @jit_step attributes {mhlo.num_partitions = 8 : i32} {
  sdy.mesh @mesh = <["data"=2, "model"=4]>
  func.func public @main(%arg0: tensor<16x32xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>}, %arg1: tensor<i32>, %arg2: tensor<32x64xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"model"}]>}) -> (tensor<16x64xf32> {jax.result_info = "out", sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {"model"}]>}) {
    %0 = stablehlo.dot %arg0, %arg2 {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"data", ?}, {?}]>]>} : (tensor<16x32xbf16>, tensor<32x64xbf16>) -> tensor<16x64xf32>
    %1 = sdy.manual_computation(%0) in_shardings=[<@mesh, [{"data"}, {}]>] out_shardings=[<@mesh, [{"data"}, {"model"}]>] manual_axes={"data"} (%arg3: tensor<8x64xf32>) {
      %2 = sdy.sharding_constraint %arg3 <@mesh, [{}, {"model"}]> : tensor<8x64xf32>
      sdy.return %2 : tensor<8x64xf32>
    } : (tensor<16x64xf32>) -> tensor<16x64xf32>
    %3 = sdy.sharding_constraint %1 <@mesh, [{"data"}, {"model":(1)2}]> : tensor<16x64xf32>
    return %3 : tensor<16x64xf32>
  }
}
